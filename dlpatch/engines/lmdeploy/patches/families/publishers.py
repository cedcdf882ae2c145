"""Makes CogVLM, GLM-4V-9B and InternVL, which transformers lacks, give their publishers' answers."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from dlpatch.engines.lmdeploy.pack import TOWERS, models_of, pack
from dlpatch.engines.lmdeploy.support import SUPPORT

if TYPE_CHECKING:
    from lmdeploy.pytorch.model_inputs import StepContext
    from lmdeploy.pytorch.models.cogvlm import CogVLMModel
    from torch import Tensor

_SINCE = ">=0.17"
_MODELS = "lmdeploy.pytorch.models"
_AGREES = "lmdeploy's model agrees with its publisher's."
_POSITIONS = "It fails for a batch of several prompts, and misplaces what follows a second image."
_FIRST_TEXT = "lmdeploy drops every text of a message but the first."
# The publisher's code has this number, and the config does not.
_COGVLM2_ROTARY_BASE = 500_000


@pack.wrap(
    f"{_MODELS}.cogvlm:CogVLMModel.__init__",
    versions=_SINCE,
    feature=models_of("cogvlm"),
    reason="CogVLM2 gets the rotary base of CogVLM, which is 50 times smaller.",
    remove_when=_AGREES,
)
def cogvlm2_rotary_base(
    original: Callable[..., None], self: CogVLMModel, config: Any, *args: Any, **kwargs: Any
) -> None:
    from lmdeploy.pytorch.nn import build_rotary_embedding

    original(self, config, *args, **kwargs)
    if "num_multi_query_heads" in vars(config):
        size = config.hidden_size // config.num_attention_heads
        self.rotary_emb = build_rotary_embedding(size, config.max_position_embeddings, _COGVLM2_ROTARY_BASE)


@pack.wrap(
    "lmdeploy.model:get_chat_template",
    versions=_SINCE,
    reason="CogVLM2 gets the template of Llama 3, with its tokenizer, and then fails on images.",
    remove_when=_AGREES,
)
def cogvlm2_template(
    original: Callable[..., Any], model_path: str, config: Any = None, trust_remote_code: bool = False
) -> Any:
    from lmdeploy.archs import get_model_arch
    from lmdeploy.model import ChatTemplateConfig

    if config is None:
        architecture, fields = get_model_arch(model_path, trust_remote_code)
        if architecture == "CogVLMForCausalLM" and "num_multi_query_heads" in vars(fields):
            config = ChatTemplateConfig("cogvlm", eoa="", stop_words=[])
    return original(model_path, config, trust_remote_code)


@pack.wrap(
    f"{_MODELS}.cogvlm:CogVLMDecoderLayer.forward",
    versions=_SINCE,
    feature=models_of("cogvlm"),
    reason="The mark that ends an image goes through the vision expert, and belongs to the language's.",
    remove_when=_AGREES,
)
def cogvlm_end_of_image(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    import torch

    vision: Tensor | None = kwargs.get("vision_ids")
    if vision is not None:
        is_followed = vision.diff(append=vision[-1:]) == 1
        language = torch.cat((kwargs["lang_ids"], vision[~is_followed]))
        kwargs |= {"vision_ids": vision[is_followed], "lang_ids": language}
    return original(*args, **kwargs)


@pack.replace(
    f"{_MODELS}.cogvlm:CogVLMForCausalLM.update_model_metas",
    versions=_SINCE,
    feature=models_of("cogvlm"),
    reason=_POSITIONS,
    remove_when=_AGREES,
)
@pack.replace(
    f"{_MODELS}.chatglm2:ChatGLMForConditionalGeneration.update_model_metas",
    versions=_SINCE,
    feature=models_of("chatglm2"),
    reason=_POSITIONS,
    remove_when=_AGREES,
)
def patches_share_a_position(
    self: object, past_key_values: Any, inputs_embeds: Tensor | None = None, context: StepContext = None
) -> list[dict[str, int]]:
    from dlpatch.engines.lmdeploy.runner.media import share_positions

    skipped = [(meta or {}).get("num_img_tokens", 0) for meta in context.model_metas or ()]
    return [{"num_img_tokens": count} for count in share_positions(context, skipped)]


@pack.wrap(
    "lmdeploy.vl.model.cogvlm:CogVLMVisionModel.to_pytorch",
    versions=_SINCE,
    feature=TOWERS,
    reason=_FIRST_TEXT,
    remove_when=_AGREES,
)
@pack.wrap(
    "lmdeploy.vl.model.glm4_v:GLM4VisionModel.to_pytorch",
    versions=_SINCE,
    feature=TOWERS,
    reason=_FIRST_TEXT,
    remove_when=_AGREES,
)
def keep_every_text(
    original: Callable[..., Any], self: object, messages: list[dict[str, Any]], *args: Any, **kwargs: Any
) -> Any:
    return original(self, list(map(_with_joined_texts, messages)), *args, **kwargs)


def _with_joined_texts(message: dict[str, Any]) -> dict[str, Any]:
    if message["role"] in ("preprocess", "forward") or not isinstance(message["content"], list):
        return message
    text = "".join(part["text"] for part in message["content"] if part["type"] == "text")
    others = [part for part in message["content"] if part["type"] != "text"]
    if not others:
        return message | {"content": text}
    return message | {"content": [{"type": "text", "text": text}, *others]}


@pack.wrap(
    f"{_MODELS}.internvl:InternVLChatModel.prepare_inputs_for_generation",
    versions=_SINCE,
    feature=models_of("internvl"),
    reason="The model gets the whole step, which no graph can take. Only its flash mode reads it.",
    remove_when="The model takes only what it uses.",
)
def internvl_without_step(original: Callable[..., dict[str, Any]], *args: Any, **kwargs: Any) -> Any:
    return original(*args, **kwargs) | {"context": None}


@pack.wrap(
    f"{_MODELS}.internvl:InternVLChatModel.__init__",
    feature=models_of("internvl"),
    reason="Flash mode drops tokens within a step, after the kernels have been told its lengths.",
    remove_when="lmdeploy drops them before it schedules the step.",
)
def refuse_internvl_flash(
    original: Callable[..., None], self: object, config: Any, *args: Any, **kwargs: Any
) -> None:
    if vars(config).get("flash_mode"):
        SUPPORT.refuse(
            "InternVL's flash mode", "Set `flash_mode` to false with `hf_overrides`, to keep every token."
        )
    original(self, config, *args, **kwargs)
