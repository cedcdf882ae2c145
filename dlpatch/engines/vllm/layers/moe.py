"""Mixtures of experts on the kernels. Gates, shared experts, scaling and reductions stay vLLM's."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.runner.moe_runner import _moe_forward
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod

from dlpatch.engines.shared import active
from dlpatch.engines.vllm.support import SUPPORT
from dlpatch.kernels.contracts import Experts, ExpertsSpec, MoeRouting, RoutingSpec

_PLAIN_ROUTERS = ("FusedTopKRouter", "FusedTopKBiasRouter", "GroupedTopKRouter")


class _KernelMethod(UnquantizedFusedMoEMethod):
    kernel: Experts
    # Routing is a step of its own.
    is_monolithic = False

    def apply(
        self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, *_: Any, **__: Any
    ) -> Tensor:
        return self.kernel(x, topk_weights, topk_ids, layer.w13_weight, layer.w2_weight)


def is_mixture(layer: Any) -> bool:
    """The runner inside a layer of 0.23 has a router too, but no experts."""
    has_experts = hasattr(layer, "routed_experts") or hasattr(layer, "runner")
    return has_experts and hasattr(layer, "moe_config") and hasattr(layer, "router")


def bind_mixture(layer: Any, dtype: torch.dtype) -> None:
    # Up to 0.23 the layer holds the weights and a runner; from 0.24 on it is the runner, and holds the rest.
    runner, experts = getattr(layer, "runner", layer), getattr(layer, "routed_experts", layer)
    # vLLM calls it as a custom op, for torch.compile. That would hide the kernels from a graph.
    runner._forward_entry = _moe_forward
    _bind_router(layer.router, layer.layer_name, dtype)
    _bind_experts(experts, layer.layer_name, dtype)


def _bind_router(router: Any, name: str, dtype: torch.dtype) -> None:
    kind = type(router).__name__
    if kind == "CustomRoutingRouter":
        return
    if kind not in _PLAIN_ROUTERS or getattr(router, "_hash_indices_table", None) is not None:
        SUPPORT.refuse_op(f"routing by {kind}", name)
    if router.scoring_func not in ("softmax", "sigmoid"):
        SUPPORT.refuse_op(f"routing with {router.scoring_func} scores", name)
    bias = getattr(router, "e_score_correction_bias", None)
    spec = RoutingSpec(
        dtype=dtype,
        experts=router.global_num_experts,
        top_k=router.top_k,
        scoring=router.scoring_func,
        renormalize=bool(router.renormalize),
        scale=getattr(router, "routed_scaling_factor", 1.0),
        groups=getattr(router, "num_expert_group", 1),
        top_groups=getattr(router, "topk_group", 1),
        biased=bias is not None,
    )
    route = active.context().build(MoeRouting, spec)

    def compute_routing(hidden_states: Tensor, router_logits: Tensor, *args: Any, **kwargs: Any) -> Any:
        weights, ids = route(router_logits, None if bias is None else bias.float())
        return weights.contiguous(), ids.contiguous()

    router._compute_routing = compute_routing


def _bind_experts(layer: Any, name: str, dtype: torch.dtype) -> None:
    needs = {
        "quantised experts": type(layer.quant_method) is not UnquantizedFusedMoEMethod,
        "experts with biases": layer.moe_config.has_bias,
        "experts with a clamped activation": getattr(layer, "swiglu_limit", None),
        "experts that weigh their input": layer.apply_router_weight_on_input,
        f"experts with {layer.activation.value}": layer.activation.value not in ("silu", "gelu", "gelu_tanh"),
    }
    for op, needed in needs.items():
        if needed:
            SUPPORT.refuse_op(op, name)
    _, hidden_size, intermediate_size = layer.w2_weight.shape
    spec = ExpertsSpec(
        dtype=dtype,
        experts=layer.global_num_experts,
        hidden_size=hidden_size,
        intermediate_size=intermediate_size,
        activation=layer.activation.value,
        local=_held_range(layer.expert_map, name),
    )
    layer.quant_method.__class__ = _KernelMethod
    layer.quant_method.kernel = active.context().build(Experts, spec)


def _held_range(expert_map: Tensor | None, name: str) -> tuple[int, int] | None:
    if expert_map is None:
        return None
    held = [expert for expert, local in enumerate(expert_map.tolist()) if local >= 0]
    if held[-1] - held[0] >= len(held):
        SUPPORT.refuse_op("experts placed round robin", name)
    return held[0], held[-1] + 1
