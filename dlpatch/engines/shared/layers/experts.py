"""The variants of a mixture of experts that the `experts` op does not take as they are."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from dlpatch.kernels.contracts import ClampedExperts, ClampedExpertsSpec, Experts, ExpertsSpec
from dlpatch.kernels.ops.activation import gate
from dlpatch.kernels.ops.experts.clamped import clamped_swiglu
from dlpatch.kernels.ops.experts.plain import sum_experts

__all__ = [
    "PLAIN_ACTIVATIONS",
    "ExpertsCall",
    "clamped_swiglu",
    "float_op",
    "one_at_a_time",
    "plain_experts",
    "soft_cap",
    "weighting_inputs",
    "with_biases",
]

PLAIN_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu2": lambda x: x.relu().square(),
}

#: Takes x, the routing weights and ids, and the weights of the two projections, as `Experts` does.
ExpertsCall = Callable[[Tensor, Tensor, Tensor, Any, Any], Tensor]


def soft_cap(x: Tensor, cap: float | None) -> Tensor:
    return x if cap is None else cap * torch.tanh(x / cap)


def float_op(spec: ExpertsSpec) -> type[Experts | ClampedExperts]:
    """Returns the op for float experts of this spec."""
    return ClampedExperts if isinstance(spec, ClampedExpertsSpec) else Experts


def with_biases(experts: Callable[..., Tensor], gate_up_bias: Tensor, down_bias: Tensor) -> ExpertsCall:
    """Gives a kernel of clamped experts its biases. Pass the model's parameters, so that reloads show."""

    def call(x: Tensor, weights: Tensor, ids: Tensor, gate_up: Any, down: Any) -> Tensor:
        return experts(x, weights, ids, gate_up, down, gate_up_bias.to(x.dtype), down_bias.to(x.dtype))

    return call


def one_at_a_time(spec: ExpertsSpec) -> Callable[..., Tensor]:
    """Returns what the spec's op computes, for weights that only `plain_experts` takes."""

    def activation(x: Tensor) -> Tensor:
        if not isinstance(spec, ClampedExpertsSpec):
            return gate(x, spec.activation)
        gates, values = x.float().chunk(2, -1)
        return clamped_swiglu(gates, values, spec.limit, spec.alpha, spec.beta).to(x.dtype)

    def call(x: Tensor, weights: Tensor, ids: Tensor, gate_up: Any, down: Any, *biases: Tensor) -> Tensor:
        return plain_experts(spec.held, activation, *biases)(x, weights, ids, gate_up, down)

    return call


def weighting_inputs(experts: ExpertsCall) -> ExpertsCall:
    """Makes the routing weights scale each expert's input instead of its output."""

    def call(x: Tensor, weights: Tensor, ids: Tensor, up: Tensor, down: Tensor) -> Tensor:
        rows = (x[:, None] * weights[..., None].to(x.dtype)).flatten(0, 1)
        outputs = experts(rows, torch.ones_like(weights).reshape(-1, 1), ids.reshape(-1, 1), up, down)
        return outputs.reshape(*ids.shape, outputs.shape[-1]).sum(1)

    return call


def plain_experts(
    held: range,
    activation: Callable[[Tensor], Tensor],
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    *,
    changes: Sequence[Callable[[Tensor, int], Tensor]] = (),
) -> ExpertsCall:
    """Returns experts in plain torch, with any activation and with biases. The caller reports the fallback.

    `activation` gets the whole output of the first projection, so it may be gated or not. `changes` give
    what adapters add to the two projections, from a projection's input and the expert's index. In place of
    stacked weights, the result also takes a function of input and bias for each expert.
    """

    def call(x: Tensor, weights: Tensor, ids: Tensor, up: Tensor, down: Tensor) -> Tensor:
        def mlp(tokens: Tensor, index: int) -> Tensor:
            def project(x: Tensor, matrices: Any, biases: Tensor | None, which: int) -> Tensor:
                matrix, bias = matrices[index], None if biases is None else biases[index]
                y = matrix(x, bias) if callable(matrix) else functional.linear(x, matrix, bias)
                return y + changes[which](x, index) if changes else y

            return project(activation(project(tokens, up, up_bias, 0)), down, down_bias, 1)

        return sum_experts(x, weights, ids, held, mlp)

    return call
