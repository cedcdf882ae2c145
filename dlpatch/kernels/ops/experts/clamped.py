"""Experts with a clamped SwiGLU, and perhaps with biases, as gpt-oss and DeepSeek-V4 have them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from math import lcm
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from dlpatch.kernels.inputs import Inputs
from dlpatch.kernels.op import Cases, Op, Packed
from dlpatch.kernels.ops.experts.plain import (
    Experts,
    ExpertsSpec,
    routed_tokens,
    sum_experts,
    trial_of_experts,
)
from dlpatch.kernels.ops.experts.quantised import QuantisedExperts, QuantisedExpertsSpec, projection_of
from dlpatch.kernels.ops.quantised import QuantisedLinear

__all__ = [
    "ClampedExperts",
    "ClampedExpertsSpec",
    "QuantisedClampedExperts",
    "QuantisedClampedExpertsSpec",
    "clamped_swiglu",
]


@dataclass(frozen=True, kw_only=True)
class ClampedExpertsSpec(ExpertsSpec):
    #: The gate is at most this, and the value lies between its negative and it. `activation` must be SiLU.
    limit: float
    #: The activation is gate * sigmoid(alpha * gate) * (value + beta).
    alpha: float = 1.0
    beta: float = 0.0
    #: Both projections have a bias.
    biased: bool = False


@dataclass(frozen=True, kw_only=True)
class QuantisedClampedExpertsSpec(ClampedExpertsSpec, QuantisedExpertsSpec):
    pass


def clamped_swiglu(gate: Tensor, up: Tensor, limit: float, alpha: float = 1.0, beta: float = 0.0) -> Tensor:
    gate = gate.clamp(max=limit)
    return gate * torch.sigmoid(alpha * gate) * (up.clamp(-limit, limit) + beta)


def _activate(x: Tensor, spec: ClampedExpertsSpec) -> Tensor:
    gate, up = x.float().chunk(2, -1)
    return clamped_swiglu(gate, up, spec.limit, spec.alpha, spec.beta).to(x.dtype)


def _own(biases: Tensor | None, index: int) -> Tensor | None:
    return None if biases is None else biases[index]


def _biases(make: Inputs, spec: ClampedExpertsSpec) -> dict[str, Any]:
    widths = {"gate_up_bias": 2 * spec.intermediate_size, "down_bias": spec.hidden_size}
    return {name: make.normal(len(spec.held), n) if spec.biased else None for name, n in widths.items()}


def _variants(spec: Any) -> Iterator[tuple[Any, int]]:
    biased = replace(spec, alpha=1.702, beta=1.0, biased=True)
    yield from [(biased, 16), (biased, 1), (spec, 16), (replace(biased, local=(2, 5)), 67), (biased, 0)]


class ClampedExperts(Op[ClampedExpertsSpec]):
    """`Experts` with a clamped SwiGLU. The gate is the first half of gate_up, not every other row.

    The biases are [held, 2 * intermediate] and [held, hidden], or both None. Under tensor parallelism,
    down_bias is zero on all ranks but one.
    """

    name = "clamped_experts"

    def __call__(
        self,
        x: Tensor,
        weights: Tensor,
        ids: Tensor,
        gate_up: Tensor,
        down: Tensor,
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
    ) -> Tensor:
        def mlp(tokens: Tensor, index: int) -> Tensor:
            both = functional.linear(tokens, gate_up[index], _own(gate_up_bias, index))
            return functional.linear(_activate(both, self.spec), down[index], _own(down_bias, index))

        return sum_experts(x, weights, ids, self.spec.held, mlp)

    @classmethod
    def tolerance(cls, dtype: torch.dtype) -> float:
        return Experts.tolerance(dtype)

    @classmethod
    def cases(cls, make: Inputs) -> Cases:
        plain = ClampedExpertsSpec(
            dtype=make.dtype, experts=8, hidden_size=128, intermediate_size=96, limit=1.2
        )
        for spec, tokens in _variants(plain):
            yield spec, routed_tokens(make, spec, tokens) | cls.example(make, spec), f"{tokens} tokens"

    @classmethod
    def trial(cls, make: Inputs, spec: ClampedExpertsSpec) -> Cases:
        return trial_of_experts(make, spec, cls.example)

    @classmethod
    def example(cls, make: Inputs, spec: ClampedExpertsSpec) -> dict[str, Any]:
        return Experts.example(make, spec) | _biases(make, spec)


class QuantisedClampedExperts(Op[QuantisedClampedExpertsSpec]):
    """`ClampedExperts`, whose projections are made and prepared as those of `QuantisedExperts` are."""

    name = "quantised_clamped_experts"
    packs = ("gate_up", "down")

    @cached_property
    def _projection(self) -> QuantisedLinear[Any]:
        return projection_of(self.spec, self.limits)

    def prepare(self, *unpacked: Tensor) -> Packed:
        """Packs one projection of any number of experts, as `QuantisedExperts.prepare` does."""
        return self._projection.prepare(*unpacked)

    def __call__(
        self,
        x: Tensor,
        weights: Tensor,
        ids: Tensor,
        gate_up: Packed,
        down: Packed,
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
    ) -> Tensor:
        def mlp(tokens: Tensor, index: int) -> Tensor:
            first, second = (tuple(part[index] for part in stack) for stack in (gate_up, down))
            both = self._projection(tokens, first, _own(gate_up_bias, index))
            return self._projection(_activate(both, self.spec), second, _own(down_bias, index))

        return sum_experts(x, weights, ids, self.spec.held, mlp)

    @classmethod
    def tolerance(cls, dtype: torch.dtype) -> float:
        return QuantisedExperts.tolerance(dtype)

    @classmethod
    def cases(cls, make: Inputs) -> Cases:
        sizes: dict[str, Any] = {"experts": 6, "hidden_size": 256, "intermediate_size": 128, "limit": 1.2}
        for projection, group in ("fp4_linear", 32), ("w8a8_linear", None), ("w4a8_linear", None):
            plain = QuantisedClampedExpertsSpec(
                dtype=make.dtype, projection=projection, group_size=group, **sizes
            )
            for spec, tokens in _variants(plain):
                arguments = routed_tokens(make, spec, tokens) | cls.example(make, spec)
                yield spec, arguments, f"{projection}, {tokens} tokens"

    @classmethod
    def trial(cls, make: Inputs, spec: QuantisedClampedExpertsSpec) -> Cases:
        return trial_of_experts(make, spec, cls.example, lcm(128, spec.group_size or 1))

    @classmethod
    def example(cls, make: Inputs, spec: QuantisedClampedExpertsSpec) -> dict[str, Any]:
        return QuantisedExperts.example(make, spec) | _biases(make, spec)
