"""The routers of mixtures of experts on the kernels."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from torch import Tensor
from vllm.model_executor.layers.fused_moe.router.custom_routing_router import CustomRoutingRouter
from vllm.model_executor.layers.fused_moe.router.fused_topk_bias_router import FusedTopKBiasRouter
from vllm.model_executor.layers.fused_moe.router.fused_topk_router import FusedTopKRouter
from vllm.model_executor.layers.fused_moe.router.grouped_topk_router import GroupedTopKRouter
from vllm.model_executor.layers.fused_moe.router.zero_expert_router import ZeroExpertRouter

from dlpatch.engines.shared.layers.arguments import Constructor, refuse_unknown
from dlpatch.engines.shared.layers.binder import Layer, PlainTorch
from dlpatch.engines.vllm.support import SUPPORT
from dlpatch.kernels import fallbacks
from dlpatch.kernels.contracts import MoeRouting, RoutingSpec

if TYPE_CHECKING:
    from vllm.model_executor.layers.fused_moe.router.base_router import BaseRouter

__all__ = ["CONSTRUCTORS", "bind_router"]

_SHARED = "top_k global_num_experts scoring_func renormalize eplb_state indices_type_getter"
_BIASED = f"{_SHARED} e_score_correction_bias routed_scaling_factor"
CONSTRUCTORS = (
    Constructor(FusedTopKRouter, _SHARED),
    Constructor(FusedTopKBiasRouter, _BIASED),
    Constructor(GroupedTopKRouter, f"{_BIASED} num_expert_group topk_group"),
    Constructor(ZeroExpertRouter, f"{_BIASED} num_logical_experts zero_expert_type"),
)


def bind_router(router: BaseRouter, layer: Layer) -> PlainTorch | None:
    if type(router) is CustomRoutingRouter:
        return PlainTorch(fallbacks.LAYER, "the model's router has a formula of its own")
    if type(router) not in [constructor.layer_class for constructor in CONSTRUCTORS]:
        SUPPORT.refuse_op(f"routing by {type(router).__name__}", layer.name)
    if router.scoring_func not in ("softmax", "sigmoid"):
        SUPPORT.refuse_op(f"routing with {router.scoring_func} scores", layer.name)
    has_identities = type(router) is ZeroExpertRouter
    if has_identities and router.zero_expert_type != "identity":
        SUPPORT.refuse_op(f"experts of the type {router.zero_expert_type}", layer.name)
    # Each of the routers has only the attributes that its formula uses.
    bias, scale, groups, top_groups = None, 1.0, 1, 1
    if isinstance(router, (FusedTopKBiasRouter, GroupedTopKRouter, ZeroExpertRouter)):
        bias, scale = router.e_score_correction_bias, router.routed_scaling_factor
    if isinstance(router, GroupedTopKRouter):
        groups, top_groups = router.num_expert_group, router.topk_group
    spec = RoutingSpec(
        dtype=layer.dtype,
        experts=len(router.e_score_correction_bias) if has_identities else router.global_num_experts,
        top_k=router.top_k,
        scoring=router.scoring_func,
        renormalize=bool(router.renormalize),
        scale=scale,
        groups=groups,
        top_groups=top_groups,
        biased=bias is not None,
    )
    route = layer.context.build(MoeRouting, spec)

    # Only a hash table would read `input_ids`, and that is an unknown argument of the constructor.
    def compute_routing(
        hidden_states: Tensor, router_logits: Tensor, indices_type: Any, input_ids: Any = None, **others: Any
    ) -> tuple[Tensor, Tensor]:
        refuse_unknown(layer.name, others)
        weights, ids = route(router_logits, None if bias is None else bias.float())
        if has_identities:
            # The experts after the real ones return their input. vLLM adds that share to the result.
            is_real = ids < router.num_logical_experts
            share = weights.masked_fill(is_real, 0).sum(-1, keepdim=True)
            router._zero_expert_output = (hidden_states * share).to(hidden_states.dtype)
            weights, ids = weights * is_real, ids * is_real
        return weights.contiguous(), ids.contiguous()

    router._compute_routing = compute_routing
    return None
