"""SGLang's router and fused experts on the kernels."""

from __future__ import annotations

from typing import Any

from sglang.srt.layers.moe.token_dispatcher.standard import StandardCombineInput
from sglang.srt.layers.moe.topk import StandardTopKOutput
from torch import Tensor

from dlpatch.engines.sglang.support import SUPPORT
from dlpatch.engines.shared.layers.binder import Layer
from dlpatch.kernels import contracts

__all__ = ["bind_experts", "bind_router"]

#: Options of SGLang's experts that the op does not take. Their own code needs Triton, so they are refused.
_EXPERT_VARIANTS = (
    "apply_router_weight_on_input",
    "no_combine",
    "gemm1_alpha",
    "gemm1_clamp_limit",
    "swiglu_limit",
)


def bind_router(layer: Layer) -> None:
    config = layer.module.topk_config
    # The router does not know the number of experts, but the layer beside it does.
    experts = getattr(getattr(layer.parent, "experts", None), "num_experts", None)
    if experts is None or config.custom_routing_function or config.scoring_func not in ("softmax", "sigmoid"):
        SUPPORT.refuse_op("a router other than softmax, grouped, or sigmoid with a bias", layer.name)
    biased, grouped = config.correction_bias is not None, config.use_grouped_topk
    spec = contracts.RoutingSpec(
        dtype=layer.dtype,
        experts=experts,
        top_k=config.top_k,
        # SGLang's biased, grouped router takes the sigmoid whatever `scoring_func` says.
        scoring="sigmoid" if biased and grouped else config.scoring_func,
        renormalize=bool(config.renormalize),
        # Without this flag, the model scales the sum of the experts itself.
        scale=config.routed_scaling_factor if config.apply_routed_scaling_factor_on_output else 1.0,
        groups=(grouped and config.num_expert_group) or 1,
        top_groups=(grouped and config.topk_group) or 1,
        biased=biased,
    )
    route = layer.context.build(contracts.MoeRouting, spec)

    def forward(hidden_states: Tensor, router_logits: Tensor, **_: Any) -> Any:
        weights, ids = route(router_logits, config.correction_bias.float() if biased else None)
        return StandardTopKOutput(weights, ids, router_logits)

    layer.module.forward = forward


def bind_experts(layer: Layer) -> None:
    module = layer.module
    config = module.moe_runner_config
    variants = [name for name in _EXPERT_VARIANTS if getattr(config, name, None)]
    if hasattr(module, "w13_weight_bias"):
        variants.append("biases")
    if not config.is_gated or config.activation not in ("silu", "gelu"):
        variants.append(f"the activation {config.activation}")
    if variants:
        SUPPORT.refuse_op(f"experts with {', '.join(variants)}", layer.name)
    count, hidden_size, intermediate_size = module.w2_weight.shape
    spec = contracts.ExpertsSpec(
        dtype=layer.dtype,
        experts=count,
        hidden_size=hidden_size,
        intermediate_size=intermediate_size,
        activation=config.activation,
    )
    experts = layer.context.build(contracts.Experts, spec)

    def forward(layer: Any, dispatch_output: Any) -> Any:
        routing, x = dispatch_output.topk_output, dispatch_output.hidden_states
        return StandardCombineInput(
            experts(x, routing.topk_weights, routing.topk_ids, layer.w13_weight, layer.w2_weight)
        )

    module.quant_method.forward = forward
