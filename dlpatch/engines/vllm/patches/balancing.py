"""Shows vLLM's expert load balancer the weights as the kernels keep them, and loads its copies."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from dlpatch.engines.vllm.pack import EXPERT_BALANCING, pack

if TYPE_CHECKING:
    from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts


@pack.replace(
    "vllm.model_executor.layers.fused_moe.routed_experts:RoutedExperts.get_expert_weights",
    versions=">=0.36",
    feature=EXPERT_BALANCING,
    independent="Only dlpatch knows which tensors its kernels read.",
    reason="It takes the layer's own parameters, which are empty once quantised experts are packed.",
    remove_when="A quantisation method names the tensors that move with an expert.",
)
def packed_expert_rows(self: RoutedExperts) -> Any:
    from dlpatch.engines.vllm.layers.balancing import expert_rows

    return expert_rows(self)


@pack.wrap(
    "vllm.model_executor.layers.fused_moe.layer:fused_moe_make_expert_params_mapping",
    versions=">=0.36",
    feature=EXPERT_BALANCING,
    reason="The loaders of MTP modules leave the redundant experts without weights.",
    remove_when="Every loader passes `num_redundant_experts`.",
)
def load_redundant_experts(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    from dlpatch.engines.vllm.layers.balancing import redundant_experts

    if not args:
        kwargs.setdefault("num_redundant_experts", redundant_experts(model))
    return original(model, *args, **kwargs)
