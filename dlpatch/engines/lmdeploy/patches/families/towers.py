"""Makes the models with towers give transformers' answers. The binder puts their attention on its op."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, cast

from dlpatch.engines.lmdeploy import compat
from dlpatch.engines.lmdeploy.pack import TOWERS, models_of, pack
from dlpatch.engines.lmdeploy.support import SUPPORT

if TYPE_CHECKING:
    from lmdeploy.pytorch.models.gemma import GemmaDecoderLayer
    from lmdeploy.pytorch.models.gemma3_vl import Gemma3ForConditionalGeneration
    from lmdeploy.pytorch.models.glm4_1v import Glm4vVisionAttention
    from lmdeploy.pytorch.models.kimi_k25 import KimiK25InputProcessor
    from lmdeploy.vl.model.base import VisionModel

    from dlpatch.engines.lmdeploy.layers.attention import PagedAttention

_SINCE = ">=0.17"
_MODELS = "lmdeploy.pytorch.models"
_LOAD = "lmdeploy.vl.engine:load_vl_model"
_AGREES = "lmdeploy's model agrees with transformers'."
_OWN_PROCESSOR = "lmdeploy makes these prompts with the checkpoint's processor."
_HALF_A_PROCESSOR = (
    "For LLaVA, lmdeploy keeps only the processor of images. For LLaVA-NeXT it also builds transformers' "
    "model, which fails with transformers 5."
)
_COMPILED = "It goes through torch.compile, which needs a C++ compiler or Triton."


@pack.wrap(
    _LOAD,
    versions="<0.17",
    reason="In these releases, other towers would run on code that nothing has compared with transformers'.",
    remove_when="lmdeploy 0.16 is no longer supported.",
)
def refuse_other_encoders(original: Callable[..., Any], model_path: str, *args: Any, **kwargs: Any) -> Any:
    from transformers import PretrainedConfig

    config, _ = PretrainedConfig.get_config_dict(model_path)
    is_known = config.get("model_type") in ("qwen2_vl", "qwen2_5_vl")
    if not is_known and not compat.serves_text_alone(kwargs.get("backend_config")):
        SUPPORT.refuse(
            "multimodal encoders other than Qwen2-VL's and Qwen2.5-VL's, before release 0.17,",
            "Install a newer lmdeploy, or pass `language_model_only` (before 0.15, `disable_vision_encoder`) "
            "to serve text alone.",
        )
    return original(model_path, *args, **kwargs)


@pack.wrap(
    _LOAD,
    versions=_SINCE,
    feature=TOWERS,
    reason="For Gemma 3, lmdeploy leaves out the tokens around an image, moves all images to the front, and "
    "drops every text but the first. For InternVL, GLM-4V and Kimi it takes no video.",
    remove_when=_OWN_PROCESSOR,
)
def prompts_by_own_processor(original: Callable[..., VisionModel], *args: Any, **kwargs: Any) -> VisionModel:
    from dlpatch.engines.lmdeploy.serving.media import use_own_processor

    model = original(*args, **kwargs)
    use_own_processor(model)
    return model


@pack.wrap(
    "lmdeploy.vl.model.llama4:LLama4VisionModel.to_pytorch",
    versions=_SINCE,
    feature=TOWERS,
    reason="For Llama 4, lmdeploy moves all images to the front, and drops every text but the first.",
    remove_when=_OWN_PROCESSOR,
)
def llama4_whole_messages(
    original: Callable[..., Any], self: Any, messages: list[dict[str, Any]], *args: Any, **kwargs: Any
) -> Any:
    from dlpatch.engines.lmdeploy.serving.media import with_one_text

    return original(self, list(map(with_one_text, messages)), *args, **kwargs)


@pack.wrap(
    "lmdeploy.vl.model.llava_hf:LlavaHfVisionModel.build_preprocessor",
    versions=_SINCE,
    feature=TOWERS,
    reason=_HALF_A_PROCESSOR,
    remove_when=_OWN_PROCESSOR,
)
@pack.wrap(
    "lmdeploy.vl.model.llava_next:LlavaNextVisionModel.build_preprocessor",
    versions=_SINCE,
    feature=TOWERS,
    reason=_HALF_A_PROCESSOR,
    remove_when=_OWN_PROCESSOR,
)
def llava_processor(original: Callable[..., None], self: Any, trust_remote_code: bool = False) -> None:
    from transformers import AutoProcessor

    if self.with_llm:  # lmdeploy's quantiser
        original(self, trust_remote_code)
        return
    self.processor = AutoProcessor.from_pretrained(self.model_path, trust_remote_code=trust_remote_code)
    self.image_token_id = self.processor.image_token_id


@pack.wrap(
    f"{_MODELS}.gemma3_vl:Gemma3ForConditionalGeneration.__init__",
    versions=_SINCE,
    feature=models_of("gemma3_vl"),
    reason="In a step with images, Gemma 3 attends in plain torch: with its scale as the dropout, without "
    "the cache, and with each image seeing the later ones.",
    remove_when=_AGREES,
)
def gemma3_image_attention(
    original: Callable[..., None], self: Gemma3ForConditionalGeneration, *args: Any, **kwargs: Any
) -> None:
    original(self, *args, **kwargs)
    self.prepare_attn_masks = lambda input_ids, positions, mask_dtype, **others: others
    layer: GemmaDecoderLayer
    for layer in self.language_model.model.layers:
        cast("PagedAttention", layer.self_attn.attn_fwd.impl).sees_whole_images = True


@pack.wrap(
    f"{_MODELS}.glm4_1v:Glm4vVisionAttention.__init__",
    versions=_SINCE,
    feature=models_of("glm4_1v"),
    reason="The tower's output projection gets a bias, which no checkpoint has and which stays unset.",
    remove_when=_AGREES,
)
def glm4v_tower_without_bias(
    original: Callable[..., None], self: Glm4vVisionAttention, *args: Any, **kwargs: Any
) -> None:
    original(self, *args, **kwargs)
    self.proj.bias = None


@pack.wrap(
    "lmdeploy.hf_configs:config_from_pretrained",
    versions=_SINCE,
    reason="Kimi's tower reads the fields of its publisher's config, and transformers' has other names.",
    remove_when=_AGREES,
)
def kimi_config_names(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    config = original(*args, **kwargs)
    if type(config).__name__ != "Kimi_K25Config":
        return config
    tower = config.vision_config
    vars(config).setdefault("media_placeholder_token_id", config.image_token_id)
    names = {
        f"init_{name}": getattr(tower, name) for name in ("pos_emb_height", "pos_emb_width", "pos_emb_time")
    }
    names |= {
        "merge_type": "sd2_tpool",
        "pos_emb_type": "divided_fixed",
        "video_attn_type": "spatial_temporal",
    }
    names |= {
        "text_hidden_size": config.text_config.hidden_size,
        "projector_ln_eps": config.projection_layer_norm_eps,
    }
    vars(tower).update(names | vars(tower))
    return config


@pack.wrap(
    f"{_MODELS}.kimi_k25:KimiK25InputProcessor.preprocess_input",
    versions=_SINCE,
    feature=models_of("kimi_k25"),
    reason="It rejects a clip of several frames, though the tower takes it.",
    remove_when="lmdeploy takes videos for Kimi.",
)
def kimi_clips(
    original: Callable[..., Any],
    self: KimiK25InputProcessor,
    input_ids: list[int],
    input_multimodals: list[dict[str, Any]] | None = None,
    **kwargs: Any,
) -> Any:
    if not input_multimodals:
        return original(self, input_ids, input_multimodals, **kwargs)
    # A clip has as many tokens as its first frame, so that frame is checked in its place.
    firsts = []
    for clip in input_multimodals:
        grid = clip["grid_thws"].clone()
        grid[..., 0] = 1
        firsts.append(clip | {"pixel_values": clip["pixel_values"][: int(grid.prod())], "grid_thws": grid})
    result = original(self, input_ids, firsts, **kwargs)
    for item, clip in zip(result.input_multimodals["image"], input_multimodals, strict=True):
        item.data, item.meta["grid_thws"] = clip["pixel_values"].to(item.data.dtype), clip["grid_thws"]
    return result


def eager_tower_norms(original: Any) -> Any:
    return inspect.unwrap(original)


for _model in ("internvl", "internvl3_hf"):
    for _function in ("pre_rms_norm", "post_rms_norm"):
        pack.build(
            f"{_MODELS}.{_model}:{_function}",
            versions=_SINCE,
            feature=models_of(_model),
            reason=_COMPILED,
            remove_when="The tower's norm across ranks runs eagerly.",
        )(eager_tower_norms)
