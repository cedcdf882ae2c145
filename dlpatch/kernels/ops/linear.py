"""Dense linear layers."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import cycle
from math import lcm
from typing import Any, TypeVar

import torch
from torch import Tensor

from dlpatch.kernels.inputs import TRIAL_TOKENS, Inputs
from dlpatch.kernels.op import Cases, Op, Spec

__all__ = ["Linear", "LinearSpec", "trial_of_weights"]


@dataclass(frozen=True, kw_only=True)
class LinearSpec(Spec):
    in_features: int
    out_features: int


LinearSpecT = TypeVar("LinearSpecT", bound=LinearSpec)


def trial_of_weights(
    make: Inputs, spec: LinearSpecT, name: str, weights: Callable[[int, int], Any], group: int = 1
) -> Cases:
    """Yields a trial's calls. `weights` makes the argument `name` from its outputs and inputs."""
    for out, width in make.affordable((spec.out_features, spec.in_features), (128, lcm(128, group))):
        arguments = {
            "x": make.normal(TRIAL_TOKENS, width),
            name: weights(out, width),
            "bias": make.normal(out),
        }
        yield replace(spec, out_features=out, in_features=width), arguments, f"{out} by {width} weights"


class Linear(Op[LinearSpec]):
    """Multiplies x [..., in] by weight [out, in], and adds bias [out]."""

    name = "linear"

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return torch.nn.functional.linear(x, weight, bias)

    @classmethod
    def cases(cls, make: Inputs) -> Cases:
        shapes = [
            ((16,), 512, 1024),
            ((1,), 576, 193),
            ((3,), 1, 1),
            ((1, 7), 67, 33),
            ((131,), 1100, 70),
            ((0,), 64, 32),
        ]
        for (rows, width, out), biased in zip(shapes, cycle((False, True))):
            spec = LinearSpec(dtype=make.dtype, in_features=width, out_features=out)
            x = make.normal(*rows, width + 8)[..., 8:] if biased else make.normal(*rows, width)
            weight, bias = make.normal(out, width), make.normal(out) if biased else None
            yield spec, {"x": x, "weight": weight, "bias": bias}, f"{rows} rows"

    @classmethod
    def trial(cls, make: Inputs, spec: LinearSpec) -> Cases:
        return trial_of_weights(make, spec, "weight", make.weights)
