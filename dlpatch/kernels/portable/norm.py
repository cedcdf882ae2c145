"""RMS norms: plain, after a residual, and gated. Each reads and writes its rows once."""

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from dlpatch.kernels import contracts
from dlpatch.kernels.portable.base import Portable, cdiv, dense, padded, warps_for
from dlpatch.kernels.portable.functions import activate

__all__ = ["KERNELS"]

_WIDEST = 32768
# Narrow rows, such as heads, share a program until it has this many values.
_LEAST_VALUES = 1024


@triton.jit(do_not_specialize=["parts", "inner"])
def _normalise(
    x: tl.tensor, other: tl.tensor, weight: tl.tensor, out: tl.tensor, total: tl.tensor, parts: tl.tensor,
    inner: tl.tensor, x_outer: tl.tensor, x_inner: tl.tensor, other_outer: tl.tensor, other_inner: tl.tensor,
    eps: tl.tensor, SIZE: tl.constexpr, GROUPS: tl.constexpr, GATE: tl.constexpr, GATE_FIRST: tl.constexpr,
    ROWS: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """`other` is the residual if there is a `total` to fill, and else the gate, if there is one."""
    part = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    offset = tl.arange(0, WIDTH)[None, :]
    inside = (part < parts) & (offset < SIZE)
    row, column = part // GROUPS, part % GROUPS * SIZE + offset
    major, minor = (row // inner).to(tl.int64), (row % inner).to(tl.int64)
    target = part.to(tl.int64) * SIZE + offset
    values = tl.load(x + major * x_outer + minor * x_inner + column, inside, 0.0).to(tl.float32)
    scales = tl.load(weight + column, inside, 0.0).to(tl.float32)
    if other is not None:
        second = tl.load(other + major * other_outer + minor * other_inner + column, inside, 0.0)
        if total is not None:
            rounded = (values + second.to(tl.float32)).to(total.dtype.element_ty)
            tl.store(total + target, rounded, inside)
            values = rounded.to(tl.float32)
        elif GATE_FIRST:
            values *= activate(second.to(tl.float32), GATE)
        else:
            scales *= activate(second.to(tl.float32), GATE)
    factor = tl.rsqrt(tl.sum(values * values, 1) / SIZE + eps)
    tl.store(out + target, values * factor[:, None] * scales, inside)


def _on_two_axes(x: Tensor) -> Tensor:
    """Returns [outer, inner, size], so that the heads of a fused projection need no copy."""
    return dense(x.reshape(-1, x.shape[-2] if x.ndim > 2 else 1, x.shape[-1]))


class _Norm(Portable):
    @classmethod
    def too_large(cls, spec: Any) -> str | None:
        is_wide = spec.size // getattr(spec, "groups", 1) > _WIDEST
        return f"the Triton kernel normalises at most {_WIDEST} values together" if is_wide else None

    def _run(
        self, x: Tensor, other: Tensor | None, weight: Tensor, total: Tensor | None = None,
        groups: int = 1, gate: str = "", gate_first: bool = False,
    ) -> Tensor:  # fmt: skip
        out = x.new_empty(x.shape) if total is None else torch.empty_like(total)
        if not out.numel():
            return out
        x, size = _on_two_axes(x), x.shape[-1] // groups
        other = None if other is None else _on_two_axes(other)
        parts, width = out.numel() // size, padded(size)
        rows = max(1, _LEAST_VALUES // width)
        _normalise[(cdiv(parts, rows),)](
            x, other, dense(weight), out, total, parts, x.shape[1], *x.stride()[:2],
            *(x if other is None else other).stride()[:2], self.spec.eps,
            size, groups, gate, gate_first, rows, width, num_warps=warps_for(rows * width),
        )  # fmt: skip
        return out


class RmsNorm(_Norm, contracts.RmsNorm):
    def __call__(self, x: Tensor, weight: Tensor) -> Tensor:
        return self._run(x, None, weight)


class AddRmsNorm(_Norm, contracts.AddRmsNorm):
    def __call__(self, x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        total = x.new_empty(x.shape, dtype=torch.promote_types(x.dtype, residual.dtype))
        return self._run(x, residual.expand_as(x), weight, total), total


class GatedRmsNorm(_Norm, contracts.GatedRmsNorm):
    def __call__(self, x: Tensor, gate: Tensor, weight: Tensor) -> Tensor:
        spec = self.spec
        return self._run(x, gate, weight, None, spec.groups, spec.activation, spec.gate_first)


KERNELS = (RmsNorm, AddRmsNorm, GatedRmsNorm)
