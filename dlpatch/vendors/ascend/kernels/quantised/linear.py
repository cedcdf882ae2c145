"""Quantised linear layers."""

from __future__ import annotations

from functools import cached_property
from typing import TypeVar

import torch
import torch_npu
from torch import Tensor

from dlpatch.kernels import contracts as ops
from dlpatch.kernels.contracts import GroupedSpec, LinearSpec, Packed, QuantisedLinear, W4A16Spec
from dlpatch.vendors.ascend.installation import chip
from dlpatch.vendors.ascend.kernels.nz import in_nz
from dlpatch.vendors.ascend.kernels.quantised import packing
from dlpatch.vendors.ascend.kernels.quantised.grouped import W4A8Product
from dlpatch.vendors.ascend.kernels.support import limits, unsupported

__all__ = ["NpuStaticW8A8Linear", "NpuW4A8Linear", "NpuW4A16Linear", "NpuW8A8Linear", "NpuW8A16Linear"]

SpecT = TypeVar("SpecT", bound=LinearSpec)
GroupedSpecT = TypeVar("GroupedSpecT", bound=GroupedSpec)

_MAX_AXIS = 65535
#: A W4A8 layer keeps each count of rows below this on the device, so that a decode step need not make one.
_KEPT_COUNTS = 513


def _size_rule(spec: LinearSpec) -> tuple[bool, str]:
    return max(spec.in_features, spec.out_features) <= _MAX_AXIS, f"at most {_MAX_AXIS} inputs and outputs"


def _group(spec: GroupedSpec) -> int:
    """Returns 0 for a scale by channel, as the ops take it."""
    return spec.group_size % spec.in_features


class _OfRows(QuantisedLinear[SpecT]):
    """The ops take a matrix that has rows."""

    def __call__(self, x: Tensor, packed: Packed, bias: Tensor | None = None) -> Tensor:
        shape = (*x.shape[:-1], self.spec.out_features)
        if not x.numel():
            return x.new_empty(shape)
        return self._multiply(x.reshape(-1, x.shape[-1]), packed, bias).view(shape)

    def _multiply(self, rows: Tensor, packed: Packed, bias: Tensor | None) -> Tensor:
        raise NotImplementedError


def _int8_matrix(weight: Tensor) -> Tensor:
    return in_nz((weight if limits().int8_weights_by_output else weight.T).contiguous())


def _as_operand(matrix: Tensor) -> Tensor:
    # It is plain again after a worker has slept.
    matrix = in_nz(matrix)
    return matrix.T if limits().int8_weights_by_output else matrix


class NpuW8A8Linear(_OfRows[LinearSpec], ops.W8A8Linear):
    @classmethod
    def unsupported(cls, spec: LinearSpec) -> str | None:
        return unsupported(spec, "npu_dynamic_quant") or unsupported(
            spec, "npu_quant_matmul", _size_rule(spec)
        )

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


class NpuW4A8Linear(_OfRows[GroupedSpec], ops.W4A8Linear):
    """Runs the grouped product with one group, since no plain product takes these scales."""

    @classmethod
    def unsupported(cls, spec: GroupedSpec) -> str | None:
        if not limits().groups_quantised:
            return f"npu_grouped_matmul takes no 4-bit weights on {chip().name}"
        rules = W4A8Product(spec.dtype, _group(spec) or None).rules(spec.in_features, spec.out_features)
        return unsupported(spec, "npu_grouped_matmul", _size_rule(spec), *rules)

    @cached_property
    def _product(self) -> W4A8Product:
        return W4A8Product(self.spec.dtype, _group(self.spec) or None)

    def prepare(self, weight: Tensor, scales: Tensor) -> Packed:
        counts = torch.arange(_KEPT_COUNTS, device=weight.device)
        return *self._product.prepare(weight[None], scales[None]), counts

    def _multiply(self, rows: Tensor, packed: Packed, bias: Tensor | None) -> Tensor:
        counts, size = packed[-1], len(rows)
        count = counts[size : size + 1] if size < len(counts) else counts.new_full((1,), size)
        rounded, steps = torch_npu.npu_dynamic_quant(rows)
        product = self._product(rounded, steps, count, packed[:-1])
        return product if bias is None else product.add_(bias)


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
