"""Gated activations."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from torch import Tensor
from torch.nn import functional

from dlpatch.kernels.op import Op, Spec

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
    """The activation of the first half of x [..., 2 * size], times the second half."""

    name = "gated_activation"

    def __call__(self, x: Tensor) -> Tensor:
        return gate(x, self.spec.activation)
