"""W8A8 and W4A16 linear layers."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from dlpatch.kernels import contracts
from dlpatch.kernels.contracts import Packed
from dlpatch.vendors.maca.kernels.library import ops
from dlpatch.vendors.shared.cuda_like import as_rows

__all__ = ["KERNELS"]


@cache
def _int8_product() -> Callable[..., object] | None:
    """Returns `cutlass_scaled_mm`, or what mctlassEx has in its place since mcoplib has dropped it."""
    if hasattr(ops, "cutlass_scaled_mm"):
        product: Callable[..., object] = ops.cutlass_scaled_mm
        return product
    try:
        from mctlassEx import ScaledGEMM
    except ImportError:
        return None
    gemm = ScaledGEMM()

    def scaled_mm(
        out: Tensor, a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, bias: Tensor | None
    ) -> None:
        bias_row = None if bias is None else bias[None]
        gemm([*out.shape, len(b)], a, b, out, a_scale, b_scale[None], bias_row, azp_adj=None, azp=None)

    return scaled_mm


class W8A8Linear(contracts.W8A8Linear):
    @classmethod
    def unsupported(cls, spec: contracts.LinearSpec) -> str | None:
        if _int8_product() is None:
            return "this mcoplib has no cutlass_scaled_mm, and mctlassEx with its ScaledGEMM is not installed"
        if spec.in_features % 16 or spec.out_features % 16:
            return "the int8 product takes sizes that are multiples of 16"
        return None

    def __call__(self, x: Tensor, packed: Packed, bias: Tensor | None = None) -> Tensor:
        (weight, scale), rows = packed, as_rows(x)
        result = rows.new_empty(len(rows), len(weight))
        if len(rows) and (multiply := _int8_product()):
            rounded = torch.empty_like(rows, dtype=torch.int8)
            token_scale = rows.new_empty((len(rows), 1), dtype=torch.float32)
            ops.dynamic_scaled_int8_quant(rounded, rows, token_scale, None)
            multiply(result, rounded, weight.t(), token_scale, scale, bias)
        return result.view(*x.shape[:-1], len(weight))


def _as_awq(levels: Tensor) -> Tensor:
    """Packs uint8 [out, n] as int32 [n, out / 8], with the outputs 0, 2, 4, 6, 1, 3, 5, 7, lowest first."""
    nibbles: Tensor = levels.t().unflatten(1, (-1, 4, 2)).transpose(2, 3).flatten(1)
    return (nibbles[:, 0::2] + nibbles[:, 1::2] * 16).contiguous().view(torch.int32)


class W4A16Linear(contracts.W4A16Linear):
    @classmethod
    def unsupported(cls, spec: contracts.W4A16Spec) -> str | None:
        # Outside these, awq_gemm prints a line and returns zeros.
        if spec.out_features % 16 or spec.group_size not in (32, 64, 128):
            return "awq_gemm takes groups of 32, 64 or 128, and a multiple of 16 outputs"
        return None

    def prepare(self, weight: Tensor, zeros: Tensor, scales: Tensor) -> Packed:
        return ops.awq_to_gptq_4bit(_as_awq(weight)), _as_awq(zeros), scales.t().contiguous()

    def __call__(self, x: Tensor, packed: Packed, bias: Tensor | None = None) -> Tensor:
        (weight, zeros, scales), rows = packed, as_rows(x)
        shape = *x.shape[:-1], len(weight)
        if not len(rows):
            return x.new_empty(shape)
        in_bfloat16 = x.dtype == torch.bfloat16
        sums = rows.new_zeros((len(rows), len(weight)) if in_bfloat16 else 0, dtype=torch.float32)
        result: Tensor = ops.awq_gemm(rows, weight, scales, zeros, 8, sums, in_bfloat16)
        return (result if bias is None else result.add_(bias)).view(shape)


KERNELS = (W8A8Linear, W4A16Linear)
