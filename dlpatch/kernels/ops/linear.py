"""Dense and quantised linear layers."""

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

__all__ = ["Linear", "LinearSpec", "Packed", "W4A16Linear", "W4A16Spec", "W8A8Linear"]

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


LinearSpecT = TypeVar("LinearSpecT", bound=LinearSpec)


def _trial(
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
        return _trial(make, spec, "weight", make.weights)


class QuantisedLinear(Op[LinearSpecT]):
    """The base of quantised ops. A layer calls `prepare` once, after loading, and keeps only the result."""

    def _finish(self, product: Tensor, bias: Tensor | None) -> Tensor:
        return (product if bias is None else product + bias.float()).to(self.spec.dtype)


class W8A8Linear(QuantisedLinear[LinearSpec]):
    """Multiplies by symmetric int8 weights with a scale for each row.

    Each token is first rounded to int8, in steps of its largest value / 127.
    """

    name = "w8a8_linear"

    def prepare(self, weight: Tensor, scale: Tensor) -> Packed:
        """Packs weight, int8 [out, in], and scale, float32 [out]."""
        return weight, scale

    def __call__(self, x: Tensor, packed: Packed, bias: Tensor | None = None) -> Tensor:
        weight, scale = packed
        token_scale = x.float().abs().amax(-1, keepdim=True).clamp_min(1e-30) / 127
        rounded = (x.float() / token_scale).round()
        return self._finish(rounded @ weight.float().T * token_scale * scale, bias)

    @classmethod
    def tolerance(cls, dtype: torch.dtype) -> float:
        # An activation halfway between two integers may be rounded to either.
        return super().tolerance(dtype) + 4e-3

    @classmethod
    def cases(cls, make: Inputs) -> Cases:
        shapes = [((16,), 512, 256), ((1,), 576, 193), ((1, 7), 67, 33), ((70,), 1152, 64), ((0,), 64, 32)]
        for (rows, width, out), biased in zip(shapes, cycle((False, True))):
            spec = LinearSpec(dtype=make.dtype, in_features=width, out_features=out)
            x = make.normal(*rows, width)
            x[..., 2:3, :] = 0
            weight = make.integers(-128, 127, out, width, dtype=torch.int8)
            packed = weight, make.normal(out, scale=0.002, dtype=torch.float32).abs() + 0.001
            bias = make.normal(out) if biased else None
            yield spec, {"x": x, "packed": packed, "bias": bias}, f"{rows} rows"

    @classmethod
    def trial(cls, make: Inputs, spec: LinearSpec) -> Cases:
        def packed(out: int, width: int) -> Packed:
            scale = (make.normal(out, dtype=torch.float32).sigmoid() + 0.5) / (74 * width**0.5)
            return make.weights(out, width, high=255).view(torch.int8), scale

        return _trial(make, spec, "packed", packed)


class W4A16Linear(QuantisedLinear[W4A16Spec]):
    """Multiplies by 4-bit weights that stand for (weight - zero) * scale, in groups of inputs."""

    name = "w4a16_linear"

    def prepare(self, weight: Tensor, zeros: Tensor, scales: Tensor) -> Packed:
        """Packs a checkpoint's tensors.

        weight is uint8 [out, in], from 0 to 15. zeros is uint8 [out, groups]. scales is [out, groups], in
        the spec's dtype.
        """
        return weight[:, 0::2] + weight[:, 1::2] * 16, zeros, scales

    def __call__(self, x: Tensor, packed: Packed, bias: Tensor | None = None) -> Tensor:
        pairs, zeros, scales = (part.float() for part in packed)
        high = (pairs / 16).floor()
        groups = torch.stack((pairs - high * 16, high), -1).view(*scales.shape, self.spec.group_size)
        weight = ((groups - zeros[..., None]) * scales[..., None]).flatten(1)
        return self._finish(x.float() @ weight.T, bias)

    @classmethod
    def cases(cls, make: Inputs) -> Cases:
        shapes = [((16,), 512, 256, 128), ((1,), 576, 200, 64), ((1, 7), 96, 33, 32), ((70,), 128, 64, 128)]
        for (rows, width, out, group), biased in zip([*shapes, ((0,), 64, 32, 32)], cycle((False, True))):
            spec = W4A16Spec(dtype=make.dtype, in_features=width, out_features=out, group_size=group)
            weight, zeros = (make.integers(0, 15, out, n, dtype=torch.uint8) for n in (width, width // group))
            packed = weight, zeros, make.normal(out, width // group, scale=0.02).abs() + 0.01
            x, bias = make.normal(*rows, width), make.normal(out) if biased else None
            yield spec, {"x": x, "packed": packed, "bias": bias}, f"{rows} rows"

    @classmethod
    def trial(cls, make: Inputs, spec: W4A16Spec) -> Cases:
        def packed(out: int, width: int) -> Packed:
            groups = width // spec.group_size
            scales = (make.normal(out, groups).sigmoid() + 0.5) / (6 * width**0.5)
            return make.weights(out, width, high=15), make.weights(out, groups, high=15), scales

        return _trial(make, spec, "packed", packed, spec.group_size)
