"""Quantised linear layers."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from math import gcd
from typing import ClassVar, TypeVar

import torch
from torch import Tensor

from dlpatch.kernels import contracts
from dlpatch.kernels.contracts import Packed
from dlpatch.vendors.maca.kernels.library import ops
from dlpatch.vendors.shared.quantised import RowProduct, offsets_of, with_offsets

__all__ = ["KERNELS", "rounded_by_token"]

SpecT = TypeVar("SpecT", bound=contracts.GroupedSpec)

_MAX_GROUP = 128


@cache
def _int8_product(name: str) -> Callable[..., object] | None:
    """Returns that op of mcoplib, or what mctlassEx has in its place since mcoplib has dropped it."""
    if hasattr(ops, name):
        product: Callable[..., object] = getattr(ops, name)
        return product
    try:
        from mctlassEx import ScaledGEMM
    except ImportError:
        return None
    gemm = ScaledGEMM()

    def scaled_mm(
        out: Tensor,
        a: Tensor,
        b: Tensor,
        a_scale: Tensor,
        b_scale: Tensor,
        azp_adj: Tensor | None = None,
        azp: Tensor | None = None,
        bias: Tensor | None = None,
    ) -> None:
        bias_row = None if bias is None else bias[None]
        gemm([*out.shape, len(b)], a, b, out, a_scale, b_scale[None], bias_row, azp_adj=azp_adj, azp=azp)

    return scaled_mm


def rounded_by_token(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Returns contiguous rows in int8, and their steps, [rows, 1]."""
    rounded = torch.empty_like(rows, dtype=torch.int8)
    steps = rows.new_empty((len(rows), 1), dtype=torch.float32)
    ops.dynamic_scaled_int8_quant(rounded, rows, steps, None)
    return rounded, steps


class _Int8Linear(RowProduct[contracts.LinearSpec]):
    _op: ClassVar[str]

    @classmethod
    def unsupported(cls, spec: contracts.LinearSpec) -> str | None:
        if _int8_product(cls._op) is None:
            return f"this mcoplib has no {cls._op}, and mctlassEx with its ScaledGEMM is not installed"
        if spec.in_features % 16 or spec.out_features % 16:
            return "the int8 product takes sizes that are multiples of 16"
        return None

    def _product(
        self, rounded: Tensor, weight: Tensor, *others: Tensor | None, bias: Tensor | None
    ) -> Tensor:
        multiply = _int8_product(self._op)
        assert multiply is not None
        result = rounded.new_empty((len(rounded), len(weight)), dtype=self.spec.dtype)
        multiply(result, rounded, weight.t(), *others, bias=bias)
        return result


class W8A8Linear(_Int8Linear, contracts.W8A8Linear):
    _op = "cutlass_scaled_mm"

    def _multiply(self, rows: Tensor, packed: Packed, bias: Tensor | None) -> Tensor:
        (weight, scale), (rounded, steps) = packed, rounded_by_token(rows)
        return self._product(rounded, weight, steps, scale, bias=bias)


class StaticW8A8Linear(_Int8Linear, contracts.StaticW8A8Linear):
    _op = "cutlass_scaled_mm_azp"

    def prepare(self, weight: Tensor, scale: Tensor, input_scale: Tensor, input_zero: Tensor) -> Packed:
        """Adds what the inputs' zero point puts into each output, which the op subtracts."""
        zero = input_zero.int()
        return weight, scale, input_scale, zero, weight.sum(1, dtype=torch.int32)[None] * zero

    def _multiply(self, rows: Tensor, packed: Packed, bias: Tensor | None) -> Tensor:
        weight, scale, step, zero, surplus = packed
        rounded = torch.empty_like(rows, dtype=torch.int8)
        ops.static_scaled_int8_quant(rounded, rows, step, zero)
        return self._product(rounded, weight, step, scale, surplus, None, bias=bias)


def _unsupported_groups(spec: contracts.GroupedSpec, op: str, least: int) -> str | None:
    # Outside these, the ops print a line and return zeros.
    if spec.out_features % 16 or spec.group_size % least:
        return f"{op} takes groups that are a multiple of {least}, and a multiple of 16 outputs"
    return None


def _in_small_groups(spec: contracts.GroupedSpec, values: Tensor) -> Tensor:
    """Repeats each group's value for the groups of 32, 64 or 128 that it is cut into."""
    return values.repeat_interleave(spec.group_size // gcd(spec.group_size, _MAX_GROUP), 1)


def _sums_for(rows: Tensor, outputs: int) -> Tensor:
    """Returns the zeros in which a weight-only product sums bfloat16."""
    return rows.new_zeros((len(rows), outputs) if rows.dtype == torch.bfloat16 else 0, dtype=torch.float32)


def _as_awq(levels: Tensor) -> Tensor:
    """Packs uint8 [out, n] as int32 [n, out / 8], with the outputs 0, 2, 4, 6, 1, 3, 5, 7, lowest first."""
    nibbles: Tensor = levels.t().unflatten(1, (-1, 4, 2)).transpose(2, 3).flatten(1)
    return (nibbles[:, 0::2] + nibbles[:, 1::2] * 16).contiguous().view(torch.int32)


class _Awq(RowProduct[SpecT]):
    @classmethod
    def unsupported(cls, spec: SpecT) -> str | None:
        return _unsupported_groups(spec, "awq_gemm", 32)

    def _repacked(self, weight: Tensor, zeros: Tensor, scales: Tensor) -> Packed:
        zeros, scales = (_in_small_groups(self.spec, values) for values in (zeros, scales))
        return ops.awq_to_gptq_4bit(_as_awq(weight)), _as_awq(zeros), scales.t().contiguous()

    def _multiply(self, rows: Tensor, packed: Packed, bias: Tensor | None) -> Tensor:
        weight, zeros, scales = packed
        sums = _sums_for(rows, len(weight))
        result: Tensor = ops.awq_gemm(rows, weight, scales, zeros, 8, sums, rows.dtype == torch.bfloat16)
        return result if bias is None else result.add_(bias)


class W4A16Linear(_Awq[contracts.W4A16Spec], contracts.W4A16Linear):
    def prepare(self, weight: Tensor, zeros: Tensor, scales: Tensor) -> Packed:
        return self._repacked(weight, zeros, scales)


class W4A8Linear(_Awq[contracts.GroupedSpec], contracts.W4A8Linear):
    """Multiplies the rounded inputs in 16 bits."""

    def prepare(self, weight: Tensor, scales: Tensor) -> Packed:
        middles = torch.full_like(scales, 8, dtype=torch.uint8)
        return self._repacked(weight, middles, scales.to(self.spec.dtype))

    def _multiply(self, rows: Tensor, packed: Packed, bias: Tensor | None) -> Tensor:
        rounded, steps = rounded_by_token(rows)
        return super()._multiply((rounded * steps).to(rows.dtype), packed, bias)


class W8A16Linear(RowProduct[contracts.GroupedSpec], contracts.W8A16Linear):
    """gptq_gemm reads 8-bit weights as symmetric."""

    @classmethod
    def unsupported(cls, spec: contracts.GroupedSpec) -> str | None:
        return _unsupported_groups(spec, "gptq_gemm", 64)

    def prepare(self, weight: Tensor, zeros: Tensor, scales: Tensor) -> Packed:
        words = weight.contiguous().view(torch.int32).t().contiguous()
        repeated = _in_small_groups(self.spec, scales).t().contiguous()
        # GPTQ stores the zero point 128 as 127.
        middles = torch.full_like(repeated, 127, dtype=torch.uint8).view(torch.int32)
        return words, middles, repeated, offsets_of(zeros, scales, 8)

    def _multiply(self, rows: Tensor, packed: Packed, bias: Tensor | None) -> Tensor:
        *operands, offsets = packed
        # An empty order of the inputs leaves them as they are.
        order, spaces = (
            rows.new_empty(0, dtype=torch.int32),
            (rows.new_empty(0), _sums_for(rows, len(offsets))),
        )
        group, is_bfloat16 = gcd(self.spec.group_size, _MAX_GROUP), rows.dtype == torch.bfloat16
        product = ops.gptq_gemm(rows, *operands, order, True, 8, group, *spaces, is_bfloat16)
        result = with_offsets(product, rows, offsets)
        return result if bias is None else result.add_(bias)


KERNELS = (W8A8Linear, StaticW8A8Linear, W4A8Linear, W4A16Linear, W8A16Linear)
