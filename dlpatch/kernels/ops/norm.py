"""RMS norm."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from dlpatch.kernels.op import Op, Spec


@dataclass(frozen=True, kw_only=True)
class NormSpec(Spec):
    size: int
    eps: float


def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps) * weight.float()).to(x.dtype)


class RmsNorm(Op[NormSpec]):
    """Normalises x [..., size] and scales it by weight [size]."""

    name = "rms_norm"

    def __call__(self, x: Tensor, weight: Tensor) -> Tensor:
        return _rms_norm(x, weight, self.spec.eps)


class AddRmsNorm(Op[NormSpec]):
    """Returns the norm of x + residual, and that sum."""

    name = "add_rms_norm"
    overwrites = ("x", "residual")

    def __call__(self, x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        total = x + residual
        return _rms_norm(total, weight, self.spec.eps), total
