"""Patches for the models with ALiBi, sinks or shared caches that compute something else than transformers."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from dlpatch.engines.vllm.pack import CACHE_GROUPS, models_of, pack

if TYPE_CHECKING:
    from torch import Tensor
    from vllm.config.vllm import VllmConfig
    from vllm.model_executor.models.bloom import BloomMLP
    from vllm.model_executor.models.gemma3n import Gemma3nSelfDecoder
    from vllm.model_executor.models.gemma3n_mm import Gemma3nForConditionalGeneration
    from vllm.model_executor.models.mimo_v2 import MiMoV2FlashDecoderLayer

_MODELS = "vllm.model_executor.models"
_AGREES = "vLLM's model agrees with transformers'."


@pack.wrap(
    f"{_MODELS}.bloom:BloomMLP.__init__",
    versions=CACHE_GROUPS,
    feature=models_of("bloom"),
    reason="It computes the exact GELU, and BLOOM was trained with the approximation by tanh.",
    remove_when=_AGREES,
)
def bloom_activation(original: Callable[..., None], self: BloomMLP, *args: Any, **kwargs: Any) -> None:
    import torch

    original(self, *args, **kwargs)
    self.gelu_impl = torch.nn.GELU(approximate="tanh")


@pack.wrap(
    f"{_MODELS}.mimo_v2:MiMoV2FlashDecoderLayer.__init__",
    versions=CACHE_GROUPS,
    feature=models_of("mimo_v2"),
    reason="It ignores the experts' scale, and the rotary settings where transformers saves them.",
    remove_when=_AGREES,
)
def mimo_settings(
    original: Callable[..., None], self: MiMoV2FlashDecoderLayer, vllm_config: VllmConfig, prefix: str = ""
) -> None:
    settings = vars(vllm_config.model_config.hf_text_config)
    for kind, name in ("full_attention", "rope_theta"), ("sliding_attention", "swa_rope_theta"):
        if rotary := (settings.get("rope_parameters") or {}).get(kind):
            settings.setdefault(name, rotary["rope_theta"])
            settings.setdefault("partial_rotary_factor", rotary.get("partial_rotary_factor", 1.0))
    original(self, vllm_config, prefix)
    if self.is_layer_sparse and (scale := settings.get("routed_scaling_factor") or 1) != 1:
        self.mlp.register_forward_hook(lambda module, inputs, output: output * scale)


@pack.wrap(
    f"{_MODELS}.gemma3n:Gemma3nSelfDecoder.forward",
    versions=CACHE_GROUPS,
    feature=models_of("gemma3n"),
    reason="Without its towers, Gemma 3n never looks up the embeddings that each layer adds.",
    remove_when=_AGREES,
)
def gemma3n_layer_embeddings(
    original: Callable[..., Any],
    self: Gemma3nSelfDecoder,
    input_ids: Tensor | None,
    positions: Tensor,
    inputs_embeds: Tensor | None = None,
    per_layer_inputs: Tensor | None = None,
    **kwargs: Any,
) -> Any:
    if per_layer_inputs is None and input_ids is not None:
        embeddings = self.get_per_layer_input_embeddings(input_ids)
        per_layer_inputs = embeddings.unflatten(-1, (self.config.num_hidden_layers, -1))
    return original(self, input_ids, positions, inputs_embeds, per_layer_inputs, **kwargs)


@pack.wrap(
    f"{_MODELS}.gemma3n_mm:Gemma3nForConditionalGeneration.forward",
    versions=CACHE_GROUPS,
    feature=models_of("gemma3n_mm"),
    reason="With its towers left out, Gemma 3n is given token ids, and takes only embeddings.",
    remove_when="vLLM's Gemma 3n works with `language_model_only`.",
)
def gemma3n_text_alone(
    original: Callable[..., Any],
    self: Gemma3nForConditionalGeneration,
    input_ids: Tensor | None,
    positions: Tensor,
    intermediate_tensors: Any = None,
    inputs_embeds: Tensor | None = None,
    **kwargs: Any,
) -> Any:
    if inputs_embeds is None and intermediate_tensors is None:
        return self.language_model.model(input_ids, positions, **kwargs)
    return original(self, input_ids, positions, intermediate_tensors, inputs_embeds, **kwargs)
