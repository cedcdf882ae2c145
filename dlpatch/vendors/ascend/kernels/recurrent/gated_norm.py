"""The gated norm that follows a recurrent op."""

from __future__ import annotations

from functools import cache

import torch
import torch_npu
from torch import Tensor
from torch.nn import functional

from dlpatch.kernels.contracts import GatedNormSpec, GatedRmsNorm
from dlpatch.vendors.ascend.kernels.support import limits, unsupported

__all__ = ["NpuGatedRmsNorm"]


@cache
def _ones(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.ones(size, dtype=dtype, device=device)


class NpuGatedRmsNorm(GatedRmsNorm):
    @classmethod
    def unsupported(cls, spec: GatedNormSpec) -> str | None:
        least, row = limits().min_norm_bytes, spec.size // spec.groups * spec.dtype.itemsize
        return unsupported(spec, "npu_rms_norm", (row >= least, f"rows of {least} bytes or more"))

    def __call__(self, x: Tensor, gate: Tensor, weight: Tensor) -> Tensor:
        if not x.numel():
            return x.new_empty(x.shape)
        spec = self.spec
        activate = functional.silu if spec.activation == "silu" else torch.sigmoid
        # The product with the gate could overflow float16 before the norm brings it back.
        rows = (x * activate(gate.float()) if spec.gate_first else x).unflatten(-1, (spec.groups, -1))
        # The op has one weight for all the groups.
        gamma = weight.to(rows.dtype) if spec.groups == 1 else _ones(rows.shape[-1], rows.dtype, x.device)
        normed: Tensor = torch_npu.npu_rms_norm(rows, gamma, spec.eps)[0]
        normed = normed.flatten(-2) if spec.groups == 1 else normed.flatten(-2) * weight
        return (normed if spec.gate_first else normed * activate(gate)).to(x.dtype)
