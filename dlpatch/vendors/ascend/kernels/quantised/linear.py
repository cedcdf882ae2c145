"""Quantised linear layers."""

from __future__ import annotations

from functools import cached_property
from typing import TypeVar

import torch
import torch_npu
from torch import Tensor

from dlpatch.kernels import contracts as ops
from dlpatch.kernels.contracts import GroupedSpec, LinearSpec, Packed, W4A16Spec
from dlpatch.vendors.ascend.installation import chip
from dlpatch.vendors.ascend.kernels.nz import in_nz
from dlpatch.vendors.ascend.kernels.quantised import packing
from dlpatch.vendors.ascend.kernels.quantised.grouped import GroupedProduct, product_for
from dlpatch.vendors.ascend.kernels.support import limits, unsupported
from dlpatch.vendors.shared.quantised import RowProduct

__all__ = [
    "Npu310PW8A8Linear",
    "NpuStaticW8A8Linear",
    "NpuW4A8Linear",
    "NpuW4A16Linear",
    "NpuW8A8Linear",
    "NpuW8A16Linear",
]

SpecT = TypeVar("SpecT", bound=LinearSpec)
GroupedSpecT = TypeVar("GroupedSpecT", bound=GroupedSpec)

_MAX_AXIS = 65535
#: A layer of one group keeps each count of rows below this, so that a decode step need not make one.
_KEPT_COUNTS = 513


def _size_rule(spec: LinearSpec) -> tuple[bool, str]:
    return max(spec.in_features, spec.out_features) <= _MAX_AXIS, f"at most {_MAX_AXIS} inputs and outputs"


def _group(spec: GroupedSpec) -> int:
    """Returns 0 for a scale by channel, as the ops take it."""
    return spec.group_size % spec.in_features


class _OfRows(RowProduct[SpecT]):
    takes_strides = True


def _int8_matrix(weight: Tensor) -> Tensor:
    return in_nz((weight if limits().int8_weights_by_output else weight.T).contiguous())


def _as_operand(matrix: Tensor) -> Tensor:
    # It is plain again after a worker has slept.
    matrix = in_nz(matrix)
    return matrix.T if limits().int8_weights_by_output else matrix


class NpuW8A8Linear(_OfRows[LinearSpec], ops.W8A8Linear):
    @classmethod
    def unsupported(cls, spec: LinearSpec) -> str | None:
        return unsupported(spec, "npu_quant_matmul", _size_rule(spec))

    def prepare(self, weight: Tensor, scale: Tensor) -> Packed:
        return _int8_matrix(weight), scale

    def _multiply(self, rows: Tensor, packed: Packed, bias: Tensor | None) -> Tensor:
        weight, scale = packed
        rounded, steps = torch_npu.npu_dynamic_quant(rows)
        product: Tensor = torch_npu.npu_quant_matmul(
            rounded,
            _as_operand(weight),
            scale,
            pertoken_scale=steps,
            bias=None if bias is None else bias.float(),
            output_dtype=self.spec.dtype,
        )
        return product


class NpuStaticW8A8Linear(_OfRows[LinearSpec], ops.StaticW8A8Linear):
    @classmethod
    def unsupported(cls, spec: LinearSpec) -> str | None:
        return unsupported(spec, "npu_quantize") or unsupported(spec, "npu_quant_matmul", _size_rule(spec))

    def prepare(self, weight: Tensor, scale: Tensor, input_scale: Tensor, input_zero: Tensor) -> Packed:
        scale = scale * input_scale
        if self.spec.dtype is torch.float16:
            # Otherwise torch_npu would encode it at every call.
            scale = packing.as_int64(packing.in_19_bits(scale))
        correction = packing.zero_correction(weight, input_zero)
        return _int8_matrix(weight), scale, correction, input_scale, input_zero.int()

    def _multiply(self, rows: Tensor, packed: Packed, bias: Tensor | None) -> Tensor:
        weight, scale, correction, step, zero = packed
        # The other mode multiplies by a reciprocal of 16 bits, which rounds some inputs the other way.
        rounded = torch_npu.npu_quantize(rows, step, zero, torch.qint8, axis=-1, div_mode=True)
        product: Tensor = torch_npu.npu_quant_matmul(
            rounded, _as_operand(weight), scale, bias=correction, output_dtype=self.spec.dtype
        )
        return product if bias is None else product.add_(bias)


class _OneGroup(_OfRows[SpecT]):
    """Runs a grouped product with one group, where no plain product serves."""

    @classmethod
    def _product_for(cls, spec: SpecT) -> GroupedProduct | None:
        group = _group(spec) if isinstance(spec, GroupedSpec) else 0
        return product_for(cls.name, spec.dtype, group or None)

    @classmethod
    def unsupported(cls, spec: SpecT) -> str | None:
        if (product := cls._product_for(spec)) is None:
            return f"no product takes these weights on {chip().name}"
        sizes = spec.in_features, spec.out_features
        return unsupported(spec, product.op, _size_rule(spec)) or product.unsupported(spec, sizes)

    @cached_property
    def _product(self) -> GroupedProduct:
        product = self._product_for(self.spec)
        assert product is not None
        return product

    def _as_group(self, weight: Tensor, scales: Tensor) -> Packed:
        counts = torch.arange(_KEPT_COUNTS, device=weight.device)
        return *self._product.prepare(weight, scales), counts

    def _multiply(self, rows: Tensor, packed: Packed, bias: Tensor | None) -> Tensor:
        counts, size = packed[-1], len(rows)
        count = counts[size : size + 1] if size < len(counts) else counts.new_full((1,), size)
        rows, steps = torch_npu.npu_dynamic_quant(rows) if self._product.takes_int8 else (rows, None)
        product = self._product(rows, steps, count, packed[:-1])
        return product if bias is None else product.add_(bias)


class NpuW4A8Linear(_OneGroup[GroupedSpec], ops.W4A8Linear):
    def prepare(self, weight: Tensor, scales: Tensor) -> Packed:
        return self._as_group(weight[None], scales[None])


class Npu310PW8A8Linear(_OneGroup[LinearSpec], ops.W8A8Linear):
    """vllm-ascend notes wrong results from the ops of `NpuW8A8Linear` on 310P, and none from this one."""

    def prepare(self, weight: Tensor, scale: Tensor) -> Packed:
        # The cast in place needs memory that the weight has to itself.
        return self._as_group(weight[None].clone(), scale[None])


class _WeightOnly(_OfRows[GroupedSpecT]):
    """The op computes (weight + offset) * scale on [in, out]."""

    @classmethod
    def unsupported(cls, spec: GroupedSpecT) -> str | None:
        return unsupported(
            spec,
            "npu_weight_quant_batchmatmul",
            _size_rule(spec),
            (
                cls.bits == 8 or spec.out_features % 8 == 0,
                f"a multiple of 8 outputs, not {spec.out_features}",
            ),
            (_group(spec) % 32 == 0, f"groups that are a multiple of 32, not {spec.group_size}"),
        )

    def prepare(self, weight: Tensor, zeros: Tensor, scales: Tensor) -> Packed:
        return packing.weight_only(weight, zeros, scales, self.bits)

    def _multiply(self, rows: Tensor, packed: Packed, bias: Tensor | None) -> Tensor:
        weight, scales, offsets = packed
        product: Tensor = torch_npu.npu_weight_quant_batchmatmul(
            rows.contiguous(),
            weight,
            scales,
            antiquant_offset=offsets,
            bias=bias.float() if bias is not None and self.spec.dtype is torch.bfloat16 else bias,
            antiquant_group_size=_group(self.spec),
        )
        return product


class NpuW4A16Linear(_WeightOnly[W4A16Spec], ops.W4A16Linear):
    pass


class NpuW8A16Linear(_WeightOnly[GroupedSpec], ops.W8A16Linear):
    pass
