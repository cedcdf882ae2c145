"""Mixtures of experts (MoE) on the kernels. Gates, shared experts, scaling and reductions stay vLLM's."""

from __future__ import annotations

from typing import Any
from weakref import WeakSet

from torch import Tensor
from vllm.model_executor.layers.fused_moe.runner.moe_runner import _moe_forward
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod

from dlpatch.engines.shared.layers.binder import Layer, PlainTorch
from dlpatch.engines.vllm import compat
from dlpatch.engines.vllm.support import SUPPORT
from dlpatch.kernels import fallbacks
from dlpatch.kernels.contracts import Experts, ExpertsSpec, MoeRouting, RoutingSpec

__all__ = ["bind_moe", "is_bound_with_its_moe", "is_moe"]

_TOP_K_ROUTERS = ("FusedTopKRouter", "FusedTopKBiasRouter", "GroupedTopKRouter")

# The routers, weights and methods that `bind_moe` has dealt with. vLLM makes modules of them too.
_bound: WeakSet[Any] = WeakSet()


class _KernelMethod(UnquantizedFusedMoEMethod):
    kernel: Experts
    # Routing is a step of its own.
    is_monolithic = False

    def apply(
        self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, *_: Any, **__: Any
    ) -> Tensor:
        return self.kernel(x, topk_weights, topk_ids, layer.w13_weight, layer.w2_weight)


def is_moe(module: Any) -> bool:
    return compat.moe_runner_and_experts(module) is not None


def is_bound_with_its_moe(module: Any) -> bool:
    return module in _bound


def bind_moe(layer: Layer) -> PlainTorch | None:
    found = compat.moe_runner_and_experts(layer.module)
    assert found is not None
    (runner, experts), router = found, layer.module.router
    # vLLM calls it as a custom op, for torch.compile. That would hide the kernels from a graph.
    runner._forward_entry = _moe_forward
    outcome = _bind_router(router, layer)
    _bind_experts(experts, layer)
    _bound.update((router, experts, experts.quant_method))
    return outcome


def _bind_router(router: Any, layer: Layer) -> PlainTorch | None:
    kind = type(router).__name__
    if kind == "CustomRoutingRouter":
        return PlainTorch(fallbacks.LAYER, "the model's router has a formula of its own")
    if kind not in _TOP_K_ROUTERS or getattr(router, "_hash_indices_table", None) is not None:
        SUPPORT.refuse_op(f"routing by {kind}", layer.name)
    if router.scoring_func not in ("softmax", "sigmoid"):
        SUPPORT.refuse_op(f"routing with {router.scoring_func} scores", layer.name)
    # Each of the routers has only the attributes that its formula uses.
    bias = getattr(router, "e_score_correction_bias", None)
    spec = RoutingSpec(
        dtype=layer.dtype,
        experts=router.global_num_experts,
        top_k=router.top_k,
        scoring=router.scoring_func,
        renormalize=bool(router.renormalize),
        scale=getattr(router, "routed_scaling_factor", 1.0),
        groups=getattr(router, "num_expert_group", 1),
        top_groups=getattr(router, "topk_group", 1),
        biased=bias is not None,
    )
    route = layer.context.build(MoeRouting, spec)

    def compute_routing(hidden_states: Tensor, router_logits: Tensor, *args: Any, **kwargs: Any) -> Any:
        weights, ids = route(router_logits, None if bias is None else bias.float())
        return weights.contiguous(), ids.contiguous()

    router._compute_routing = compute_routing
    return None


def _bind_experts(experts: Any, layer: Layer) -> None:
    activation = experts.activation.value
    missing_ops = {
        "quantised experts": type(experts.quant_method) is not UnquantizedFusedMoEMethod,
        "experts with biases": experts.moe_config.has_bias,
        "experts with a clamped activation": experts.swiglu_limit,
        "experts that scale their input by the router's weight": experts.apply_router_weight_on_input,
        f"experts with the activation {activation}": activation not in ("silu", "gelu", "gelu_tanh"),
    }
    for op, is_needed in missing_ops.items():
        if is_needed:
            SUPPORT.refuse_op(op, layer.name)
    _, hidden_size, intermediate_size = experts.w2_weight.shape
    spec = ExpertsSpec(
        dtype=layer.dtype,
        experts=experts.global_num_experts,
        hidden_size=hidden_size,
        intermediate_size=intermediate_size,
        activation=activation,
        local=_local_range(experts.expert_map, layer.name),
    )
    experts.quant_method.__class__ = _KernelMethod
    experts.quant_method.kernel = layer.context.build(Experts, spec)


def _local_range(expert_map: Tensor | None, layer_name: str) -> tuple[int, int] | None:
    """Returns the range of experts that this rank holds, or None if it holds all."""
    if expert_map is None:
        return None
    local = [expert for expert, index in enumerate(expert_map.tolist()) if index >= 0]
    if local[-1] - local[0] >= len(local):
        SUPPORT.refuse_op("experts that are placed round robin", layer_name)
    return local[0], local[-1] + 1
