"""Patches for the places where vLLM's own model code computes something else than transformers."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

from dlpatch.engines.vllm.pack import models_of, pack

if TYPE_CHECKING:
    from vllm.config.vllm import VllmConfig
    from vllm.model_executor.layers.activation import XIELU
    from vllm.model_executor.models.laguna import LagunaForCausalLM
    from vllm.model_executor.models.llama4 import Llama4ForCausalLM
    from vllm.model_executor.models.mistral import MistralAttention
    from vllm.model_executor.models.qwen3_omni_moe_thinker import Qwen3OmniMoeAudioEncoder
    from vllm.model_executor.models.qwen3_vl_moe import Qwen3VLMoeForConditionalGeneration

_MODELS = "vllm.model_executor.models"
_AGREES = "vLLM's model agrees with transformers'."

_Init = Callable[..., None]


@pack.wrap(
    "vllm.model_executor.layers.activation:XIELU.__init__",
    feature=models_of("apertus"),
    reason="Apertus's activation computes its slopes in bfloat16, whatever the model's dtype.",
    remove_when=_AGREES,
)
def apertus_activation(original: _Init, self: XIELU, *args: Any, **kwargs: Any) -> None:
    import torch

    original(self, *args, **{"dtype": torch.get_default_dtype()} | kwargs)


@pack.wrap(
    f"{_MODELS}.llama4:Llama4ForCausalLM.__init__",
    feature=models_of("llama4"),
    reason="It switches `attn_temperature_tuning` by the length of the context, whatever the config says.",
    remove_when=_AGREES,
)
def llama4_query_scale(
    original: _Init, self: Llama4ForCausalLM, *, vllm_config: VllmConfig, **kwargs: Any
) -> None:
    model, name = vllm_config.model_config, "attn_temperature_tuning"
    model.override_generation_config.setdefault(name, getattr(model.hf_text_config, name))
    original(self, vllm_config=vllm_config, **kwargs)


@pack.wrap(
    f"{_MODELS}.mistral:MistralAttention.__init__",
    feature=models_of("mistral"),
    reason="It scales the queries of late positions only for a config in Mistral's own format.",
    remove_when=_AGREES,
)
def ministral3_query_scale(
    original: _Init, self: MistralAttention, config: Any, *args: Any, **kwargs: Any
) -> None:
    rotary, length = getattr(config, "rope_parameters", None) or {}, "original_max_position_embeddings"
    if (beta := rotary.get("llama_4_scaling_beta")) and not getattr(config, "llama_4_scaling", None):
        config.llama_4_scaling = {"beta": beta, length: rotary[length]}
    original(self, config, *args, **kwargs)


@pack.wrap(
    f"{_MODELS}.laguna:LagunaForCausalLM.load_weights",
    feature=models_of("laguna"),
    reason="It drops the routers' correction biases.",
    remove_when=_AGREES,
)
def laguna_router_biases(
    original: Callable[..., Any], self: LagunaForCausalLM, weights: Iterable[tuple[str, Any]]
) -> Any:
    leaf = ".e_score_correction_bias"
    biases = {name: value for name, value in self.named_parameters() if name.endswith(leaf)}
    by_block = {name.partition(".mlp.")[0]: value for name, value in biases.items()}

    def others() -> Iterator[tuple[str, Any]]:
        for name, tensor in weights:
            if name.endswith(leaf):
                by_block[name.partition(".mlp.")[0]].data.copy_(tensor)
            else:
                yield name, tensor

    return original(self, others()) | biases.keys()


@pack.wrap(
    f"{_MODELS}.qwen3_vl_moe:Qwen3VLMoeForConditionalGeneration.load_weights",
    feature=models_of("qwen3_vl_moe"),
    reason="transformers 5 saves the experts of this model transposed.",
    remove_when="vLLM reads both layouts.",
)
def qwen3_vl_expert_layout(
    original: Callable[..., Any], self: Qwen3VLMoeForConditionalGeneration, weights: Iterable[tuple[str, Any]]
) -> Any:
    from dlpatch.engines.shared.weights.layouts import with_inputs_first

    hidden_size = self.config.text_config.hidden_size
    return original(self, ((name, with_inputs_first(name, value, hidden_size)) for name, value in weights))


@pack.wrap(
    f"{_MODELS}.qwen3_omni_moe_thinker:Qwen3OmniMoeAudioEncoder.__init__",
    feature=models_of("qwen3_omni_moe_thinker"),
    reason="It reads a tensor, which fails on the meta device, where unused towers are built.",
    remove_when="It computes that length with numbers.",
)
def qwen3_omni_without_audio(
    original: _Init, self: Qwen3OmniMoeAudioEncoder, *args: Any, **kwargs: Any
) -> None:
    import torch

    device = torch.get_default_device()
    with torch.device("cpu" if device.type == "meta" else device):
        original(self, *args, **kwargs)
