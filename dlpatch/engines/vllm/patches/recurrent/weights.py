"""Lets the hybrid models load what transformers saves."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from dlpatch.engines.vllm.pack import CACHE_GROUPS, models_of, pack

if TYPE_CHECKING:
    from vllm.model_executor.models.olmo_hybrid import OlmoHybridForCausalLM


@pack.wrap(
    "vllm.model_executor.models.olmo_hybrid:OlmoHybridForCausalLM.load_weights",
    versions=CACHE_GROUPS,
    feature=models_of("olmo_hybrid"),
    reason="transformers saves the norms of this model under their older names.",
    remove_when="vLLM reads both names.",
)
def olmo_hybrid_norms(
    original: Callable[..., Any], self: OlmoHybridForCausalLM, weights: Iterable[tuple[str, Any]]
) -> Any:
    def renamed(name: str) -> str:
        name = name.replace(".attention_layer_norm.", ".input_layernorm.")
        return name.replace(".feedforward_layer_norm.", ".post_attention_layernorm.")

    return original(self, ((renamed(name), tensor) for name, tensor in weights))
