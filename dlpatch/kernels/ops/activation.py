"""Gated activations."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import product
from typing import Literal, get_args

from torch import Tensor
from torch.nn import functional

from dlpatch.kernels.inputs import TRIAL_TOKENS, Inputs
from dlpatch.kernels.op import Cases, Op, Spec

__all__ = ["Activation", "ActivationSpec", "GatedActivation", "gate"]

Activation = Literal["silu", "gelu", "gelu_tanh"]


@dataclass(frozen=True, kw_only=True)
class ActivationSpec(Spec):
    #: Width of the result.
    size: int
    activation: Activation = "silu"


def gate(x: Tensor, activation: Activation) -> Tensor:
    gates, values = x.float().chunk(2, -1)
    if activation == "silu":
        gates = functional.silu(gates)
    else:
        gates = functional.gelu(gates, approximate={"gelu": "none", "gelu_tanh": "tanh"}[activation])
    return (gates * values).to(x.dtype)


class GatedActivation(Op[ActivationSpec]):
    """Applies the activation to the first half of x [..., 2 * size], and multiplies by the second half."""

    name = "gated_activation"

    def __call__(self, x: Tensor) -> Tensor:
        return gate(x, self.spec.activation)

    @classmethod
    def cases(cls, make: Inputs) -> Cases:
        shapes = [(16, 1536), (1, 5, 67), (1, 1), (0, 64)]
        for activation, (*rows, size) in product(get_args(Activation), shapes):
            spec = ActivationSpec(dtype=make.dtype, size=size, activation=activation)
            yield spec, {"x": make.normal(*rows, 2 * size, scale=2)}, f"{rows} rows"

    @classmethod
    def trial(cls, make: Inputs, spec: ActivationSpec) -> Cases:
        yield spec, {"x": make.normal(TRIAL_TOKENS, 2 * spec.size, scale=2)}, f"{TRIAL_TOKENS} rows"
