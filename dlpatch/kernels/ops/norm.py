"""RMS norm."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import cycle

import torch
from torch import Tensor

from dlpatch.kernels.inputs import TRIAL_TOKENS, Inputs
from dlpatch.kernels.op import Cases, Op, Spec

__all__ = ["AddRmsNorm", "NormSpec", "RmsNorm"]


@dataclass(frozen=True, kw_only=True)
class NormSpec(Spec):
    size: int
    eps: float


def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps) * weight.float()).to(x.dtype)


def _cases(make: Inputs, *names: str) -> Cases:
    # The small values let eps count, and the large ones overflow a sum of squares in float16.
    shapes = [((16, 1024), 1.0), ((1, 576), 0.002), ((1, 5, 67), 300.0), ((3, 4, 128), 1.0), ((0, 64), 1.0)]
    for ((*rows, size), scale), offset in zip(shapes, cycle((0, 16))):
        arguments = {name: make.normal(*rows, size + offset, scale=scale)[..., offset:] for name in names}
        spec = NormSpec(dtype=make.dtype, size=size, eps=1e-5)
        yield spec, {**arguments, "weight": make.normal(size)}, f"{rows} rows"


def _trial(make: Inputs, spec: NormSpec, *names: str) -> Cases:
    arguments = {name: make.normal(TRIAL_TOKENS, spec.size, scale=3) for name in names}
    yield spec, {**arguments, "weight": make.normal(spec.size)}, f"{TRIAL_TOKENS} rows"


class RmsNorm(Op[NormSpec]):
    """Normalises x [..., size] and scales it by weight [size]."""

    name = "rms_norm"

    def __call__(self, x: Tensor, weight: Tensor) -> Tensor:
        return _rms_norm(x, weight, self.spec.eps)

    @classmethod
    def cases(cls, make: Inputs) -> Cases:
        return _cases(make, "x")

    @classmethod
    def trial(cls, make: Inputs, spec: NormSpec) -> Cases:
        return _trial(make, spec, "x")


class AddRmsNorm(Op[NormSpec]):
    """Returns the norm of x + residual, and that sum."""

    name = "add_rms_norm"
    overwrites = ("x", "residual")

    def __call__(self, x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        total = x + residual
        return _rms_norm(total, weight, self.spec.eps), total

    @classmethod
    def cases(cls, make: Inputs) -> Cases:
        return _cases(make, "x", "residual")

    @classmethod
    def trial(cls, make: Inputs, spec: NormSpec) -> Cases:
        return _trial(make, spec, "x", "residual")
