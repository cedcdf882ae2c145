"""The forwards of SGLang's router and fused experts, on the kernels."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.layers.moe.token_dispatcher.standard import StandardCombineInput
from sglang.srt.layers.moe.topk import StandardTopKOutput
from torch import Tensor

from dlpatch.engines.sglang.support import SUPPORT
from dlpatch.engines.shared import active
from dlpatch.kernels import contracts as ops

_EXPERT_VARIANTS = (
    "apply_router_weight_on_input",
    "no_combine",
    "gemm1_alpha",
    "gemm1_clamp_limit",
    "swiglu_limit",
)


def routing(config: Any, dtype: torch.dtype, experts: int | None) -> Callable[..., Any]:
    if experts is None or config.custom_routing_function or config.scoring_func not in ("softmax", "sigmoid"):
        SUPPORT.refuse_op("a router other than softmax, grouped or sigmoid with bias")
    biased, grouped = config.correction_bias is not None, config.use_grouped_topk
    spec = ops.RoutingSpec(
        dtype=dtype,
        experts=experts,
        top_k=config.top_k,
        # SGLang's biased, grouped router takes the sigmoid whatever `scoring_func` says.
        scoring="sigmoid" if biased and grouped else config.scoring_func,
        renormalize=bool(config.renormalize),
        # Otherwise the model scales the experts' sum itself.
        scale=config.routed_scaling_factor if config.apply_routed_scaling_factor_on_output else 1.0,
        groups=(grouped and config.num_expert_group) or 1,
        top_groups=(grouped and config.topk_group) or 1,
        biased=biased,
    )
    route = active.context().build(ops.MoeRouting, spec)

    def forward(hidden_states: Tensor, router_logits: Tensor, **_: Any) -> Any:
        weights, ids = route(router_logits, config.correction_bias.float() if biased else None)
        return StandardTopKOutput(weights, ids, router_logits)

    return forward


def experts(layer: Any, dtype: torch.dtype) -> Callable[..., Any]:
    config = layer.moe_runner_config
    variants = [name for name in _EXPERT_VARIANTS if getattr(config, name, None)]
    if hasattr(layer, "w13_weight_bias"):
        variants.append("biases")
    if not config.is_gated or config.activation not in ("silu", "gelu"):
        variants.append(f"the activation {config.activation}")
    if variants:
        SUPPORT.refuse_op(f"experts with {', '.join(variants)}")
    count, hidden_size, intermediate_size = layer.w2_weight.shape
    spec = ops.ExpertsSpec(
        dtype=dtype,
        experts=count,
        hidden_size=hidden_size,
        intermediate_size=intermediate_size,
        activation=config.activation,
    )
    mix = active.context().build(ops.Experts, spec)

    def forward(layer: Any, dispatch_output: Any) -> Any:
        chosen = dispatch_output.topk_output
        x = dispatch_output.hidden_states
        return StandardCombineInput(
            mix(x, chosen.topk_weights, chosen.topk_ids, layer.w13_weight, layer.w2_weight)
        )

    return forward
