"""Experts whose projections are quantised linear layers."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from math import lcm
from typing import Any

import torch
from torch import Tensor

from dlpatch.kernels.inputs import Inputs
from dlpatch.kernels.limits import Limits
from dlpatch.kernels.op import Cases, Op, Packed
from dlpatch.kernels.ops import quantised
from dlpatch.kernels.ops.activation import gate
from dlpatch.kernels.ops.experts.plain import ExpertsSpec, routed_tokens, sum_experts, trial_of_experts
from dlpatch.kernels.ops.quantised import QuantisedLinear

__all__ = ["PROJECTIONS", "QuantisedExperts", "QuantisedExpertsSpec", "projection_of"]

#: The ops that an expert's projections can be, by their names, with the group sizes of their cases.
_GROUPS: dict[type[QuantisedLinear[Any]], tuple[int | None, ...]] = {
    quantised.W8A8Linear: (None,),
    quantised.StaticW8A8Linear: (None,),
    quantised.W4A8Linear: (None, 64),
    quantised.W4A16Linear: (32, None),
    quantised.W8A16Linear: (None, 64),
    quantised.Fp8Linear: (128, None),
    quantised.Fp4Linear: (32,),
}
PROJECTIONS = {contract.name: contract for contract in _GROUPS}


@dataclass(frozen=True, kw_only=True)
class QuantisedExpertsSpec(ExpertsSpec):
    #: The name of the op that both projections are, such as "w8a8_linear".
    projection: str
    #: Inputs that share a scale. None: a scale by channel.
    group_size: int | None = None


def projection_of(spec: QuantisedExpertsSpec, limits: Limits) -> QuantisedLinear[Any]:
    """Returns the reference of a projection. It takes its sizes from its arguments, so one serves both."""
    contract = PROJECTIONS[spec.projection]
    sizes = spec.hidden_size, 2 * spec.intermediate_size, spec.group_size
    return contract(contract.spec_for(spec.dtype, *sizes), limits)


class QuantisedExperts(Op[QuantisedExpertsSpec]):
    """`Experts`, with each of an expert's two products made as the op `spec.projection` makes it.

    gate_up and down are each a result of `prepare`.
    """

    name = "quantised_experts"
    packs = ("gate_up", "down")

    @cached_property
    def _projection(self) -> QuantisedLinear[Any]:
        return projection_of(self.spec, self.limits)

    def prepare(self, *unpacked: Tensor) -> Packed:
        """Packs one projection of any number of experts, from the linear op's arguments of `prepare`.

        Arguments and results have the experts on an added first axis. A caller may pack a few experts at a
        time, and join or reorder the results along that axis.
        """
        return self._projection.prepare(*unpacked)

    def __call__(self, x: Tensor, weights: Tensor, ids: Tensor, gate_up: Packed, down: Packed) -> Tensor:
        def mlp(tokens: Tensor, index: int) -> Tensor:
            both = self._projection(tokens, tuple(part[index] for part in gate_up))
            return self._projection(gate(both, self.spec.activation), tuple(part[index] for part in down))

        return sum_experts(x, weights, ids, self.spec.held, mlp)

    @classmethod
    def tolerance(cls, dtype: torch.dtype) -> float:
        # The least difference in the first product changes how the second one's inputs are rounded.
        return 2 * super().tolerance(dtype) + 1.5e-2

    @classmethod
    def cases(cls, make: Inputs) -> Cases:
        for contract, groups in _GROUPS.items():
            sizes = {"experts": 6, "hidden_size": 256, "intermediate_size": 128}
            plain = QuantisedExpertsSpec(dtype=make.dtype, projection=contract.name, **sizes)  # type: ignore[arg-type]
            first = replace(plain, group_size=groups[0])
            share = replace(plain, group_size=groups[-1], local=(2, 5), activation="gelu_tanh")
            for spec, tokens in (first, 16), (first, 1), (share, 67), (share, 0):
                arguments = routed_tokens(make, spec, tokens) | cls.example(make, spec)
                yield spec, arguments, f"{contract.name}, {tokens} tokens"

    @classmethod
    def trial(cls, make: Inputs, spec: QuantisedExpertsSpec) -> Cases:
        return trial_of_experts(make, spec, cls.example, lcm(128, spec.group_size or 1))

    @classmethod
    def example(cls, make: Inputs, spec: QuantisedExpertsSpec) -> dict[str, Any]:
        def stacked(out: int, width: int) -> Packed:
            example = PROJECTIONS[spec.projection].example
            experts = [example(make, out, width, spec.group_size or width) for _ in spec.held]
            return tuple(torch.stack(parts) for parts in zip(*experts, strict=True))

        hidden, inner = spec.hidden_size, spec.intermediate_size
        return {"gate_up": stacked(2 * inner, hidden), "down": stacked(hidden, inner)}
