"""Norms, the gated activation and rotary embedding."""

from __future__ import annotations

import torch
import torch_npu
from torch import Tensor

from dlpatch.kernels.ops.activation import ActivationSpec, GatedActivation
from dlpatch.kernels.ops.norm import AddRmsNorm, NormSpec, RmsNorm
from dlpatch.kernels.ops.rotary import MultimodalRotary, Rotary, RotarySpec
from dlpatch.vendors.ascend.kernels.support import limits, unsupported

__all__ = ["NpuAddRmsNorm", "NpuGatedActivation", "NpuMultimodalRotary", "NpuRmsNorm", "NpuRotary"]


def _unsupported_norm(spec: NormSpec, op: str) -> str | None:
    least = limits().min_norm_bytes
    return unsupported(spec, op, (spec.size * spec.dtype.itemsize >= least, f"rows of {least} bytes or more"))


class NpuRmsNorm(RmsNorm):
    @classmethod
    def unsupported(cls, spec: NormSpec) -> str | None:
        return _unsupported_norm(spec, "npu_rms_norm")

    def __call__(self, x: Tensor, weight: Tensor) -> Tensor:
        rows = x if x.dim() > 1 else x[None]
        normed: Tensor = torch_npu.npu_rms_norm(rows, weight.to(x.dtype), self.spec.eps)[0]
        return normed if x.dim() > 1 else normed[0]


class NpuAddRmsNorm(AddRmsNorm):
    @classmethod
    def unsupported(cls, spec: NormSpec) -> str | None:
        return _unsupported_norm(spec, "npu_add_rms_norm")

    def __call__(self, x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        if not x.numel():
            return x, residual
        normed, _, total = torch_npu.npu_add_rms_norm(x, residual, weight.to(x.dtype), self.spec.eps)
        return normed, total


class NpuGatedActivation(GatedActivation):
    @classmethod
    def unsupported(cls, spec: ActivationSpec) -> str | None:
        return unsupported(spec, "npu_swiglu", (spec.activation == "silu", f"silu, not {spec.activation}"))

    def __call__(self, x: Tensor) -> Tensor:
        if not x.numel():
            return x[..., : self.spec.size]
        gated: Tensor = torch_npu.npu_swiglu(x.contiguous(), -1)
        return gated


def _unsupported_rotary(spec: RotarySpec) -> str | None:
    rule = spec.rotary_dim in (64, 128), f"a rotary size of 64 or 128, not {spec.rotary_dim}"
    return unsupported(spec, "npu_apply_rotary_pos_emb", rule)


def _rotate(spec: RotarySpec, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    if not len(query):
        return query, key
    partial = spec.rotary_dim < spec.head_dim

    def as_halves(x: Tensor) -> Tensor:
        leading = x[..., : spec.rotary_dim] if partial else x
        if spec.interleaved:
            leading = leading.unflatten(-1, (-1, 2)).transpose(-1, -2).flatten(-2)
        return leading.contiguous()[None]

    def restored(rotated: Tensor, x: Tensor) -> Tensor:
        if spec.interleaved:
            rotated = rotated.unflatten(-1, (2, -1)).transpose(-1, -2).flatten(-2)
        return torch.cat((rotated[0], x[..., spec.rotary_dim :]), -1) if partial else rotated[0]

    cos, sin = (torch.cat((angles, angles), -1).to(spec.dtype)[None, :, None] for angles in (cos, sin))
    rotated_query, rotated_key = torch_npu.npu_apply_rotary_pos_emb(
        as_halves(query), as_halves(key), cos, sin, layout="BSND", rotary_mode="half"
    )
    return restored(rotated_query, query), restored(rotated_key, key)


class NpuRotary(Rotary):
    @classmethod
    def unsupported(cls, spec: RotarySpec) -> str | None:
        return _unsupported_rotary(spec)

    def __call__(self, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        return _rotate(self.spec, query, key, cos, sin)


class NpuMultimodalRotary(MultimodalRotary):
    @classmethod
    def unsupported(cls, spec: RotarySpec) -> str | None:
        return _unsupported_rotary(spec)

    def __call__(self, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        return _rotate(self.spec, query, key, self.merge_axes(cos), self.merge_axes(sin))
