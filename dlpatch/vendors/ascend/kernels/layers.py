"""Norms, the gated activation and the dense linear layer."""

from __future__ import annotations

import torch_npu
from torch import Tensor

from dlpatch.kernels.ops.activation import ActivationSpec, GatedActivation
from dlpatch.kernels.ops.linear import Linear
from dlpatch.kernels.ops.norm import AddRmsNorm, NormSpec, RmsNorm
from dlpatch.vendors.ascend.kernels.support import limits, unsupported

__all__ = ["NpuAddRmsNorm", "NpuGatedActivation", "NpuLinear", "NpuRmsNorm"]


class NpuLinear(Linear):
    """torch_npu already runs torch's linear on CANN's matrix multiplication."""


def _unsupported_norm(spec: NormSpec, op: str) -> str | None:
    least = limits().min_norm_bytes
    return unsupported(spec, op, (spec.size * spec.dtype.itemsize >= least, f"rows of {least} bytes or more"))


class NpuRmsNorm(RmsNorm):
    @classmethod
    def unsupported(cls, spec: NormSpec) -> str | None:
        return _unsupported_norm(spec, "npu_rms_norm")

    def __call__(self, x: Tensor, weight: Tensor) -> Tensor:
        if not x.numel():
            return x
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
        alignment = limits().gate_alignment
        return unsupported(
            spec,
            "npu_swiglu",
            (spec.activation == "silu", f"silu, not {spec.activation}"),
            (spec.size % alignment == 0, f"a width that is a multiple of {alignment}, not {spec.size}"),
        )

    def __call__(self, x: Tensor) -> Tensor:
        if not x.numel():
            return x[..., : self.spec.size]
        gated: Tensor = torch_npu.npu_swiglu(x.contiguous(), -1)
        return gated
