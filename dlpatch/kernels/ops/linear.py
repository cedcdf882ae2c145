"""Dense and quantised linear layers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from dlpatch.kernels.op import Op, Spec

#: A quantised weight in the form that its kernel's `prepare` chose.
Packed = tuple[Tensor, ...]


@dataclass(frozen=True, kw_only=True)
class LinearSpec(Spec):
    in_features: int
    out_features: int


@dataclass(frozen=True, kw_only=True)
class W4A16Spec(LinearSpec):
    #: Inputs that share a scale and a zero point. It divides `in_features`.
    group_size: int


class Linear(Op[LinearSpec]):
    """x [..., in] times weight [out, in], plus bias [out]."""

    name = "linear"

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return torch.nn.functional.linear(x, weight, bias)


LinearSpecT = TypeVar("LinearSpecT", bound=LinearSpec)


class QuantisedLinear(Op[LinearSpecT]):
    """A layer calls `prepare` once, after loading, and keeps only what it returns."""

    def _finish(self, product: Tensor, bias: Tensor | None) -> Tensor:
        return (product if bias is None else product + bias.float()).to(self.spec.dtype)


class W8A8Linear(QuantisedLinear[LinearSpec]):
    """Symmetric int8 weights, a scale a row. Each token is rounded to int8 by its largest value / 127."""

    name = "w8a8_linear"

    def prepare(self, weight: Tensor, scale: Tensor) -> Packed:
        """weight: int8 [out, in]. scale: float32 [out]."""
        return weight, scale

    def __call__(self, x: Tensor, packed: Packed, bias: Tensor | None = None) -> Tensor:
        weight, scale = packed
        token_scale = x.float().abs().amax(-1, keepdim=True).clamp_min(1e-30) / 127
        rounded = (x.float() / token_scale).round()
        return self._finish(rounded @ weight.float().T * token_scale * scale, bias)


class W4A16Linear(QuantisedLinear[W4A16Spec]):
    """4-bit weights worth (weight - zero) * scale, by groups of inputs."""

    name = "w4a16_linear"

    def prepare(self, weight: Tensor, zeros: Tensor, scales: Tensor) -> Packed:
        """weight: uint8 [out, in], 0 to 15. zeros: uint8 [out, groups]. scales: [out, groups], in dtype."""
        return weight[:, 0::2] + weight[:, 1::2] * 16, zeros, scales

    def __call__(self, x: Tensor, packed: Packed, bias: Tensor | None = None) -> Tensor:
        pairs, zeros, scales = (part.float() for part in packed)
        high = (pairs / 16).floor()
        groups = torch.stack((pairs - high * 16, high), -1).view(*scales.shape, self.spec.group_size)
        weight = ((groups - zeros[..., None]) * scales[..., None]).flatten(1)
        return self._finish(x.float() @ weight.T, bias)
