"""Quantised linear layers. Newer torch_mlu_ops has `scaled_matmul` in place of older ops."""

from __future__ import annotations

from typing import TypeVar

import torch
import torch_mlu_ops as tmo
from torch import Tensor

from dlpatch.kernels import contracts
from dlpatch.kernels.contracts import Packed
from dlpatch.vendors.camb.kernels.library import takes
from dlpatch.vendors.shared.quantised import RowProduct, offsets_of, with_offsets

__all__ = ["KERNELS", "signed_pairs"]

SpecT = TypeVar("SpecT", bound=contracts.LinearSpec)

_GROUPS = (64, 128, 256, 512)


def _unsupported(spec: contracts.LinearSpec, op: str) -> str | None:
    if not hasattr(tmo, op):
        return f"this torch_mlu_ops has no {op}"
    return f"{op} gives 16-bit results only" if spec.dtype == torch.float32 else None


class W8A8Linear(RowProduct[contracts.LinearSpec], contracts.W8A8Linear):
    @classmethod
    def unsupported(cls, spec: contracts.LinearSpec) -> str | None:
        return _unsupported(spec, "scaled_matmul")

    def _multiply(self, rows: Tensor, packed: Packed, bias: Tensor | None) -> Tensor:
        weight, scale = packed
        rounded, token_scale = tmo.scaled_quantize(
            rows, quant_type=torch.int8, quant_mode="dynamic_per_token"
        )
        # Where the op has this parameter, its default stands for 16-bit inputs.
        bits = {"a_quant_bit_size": 8} if takes("scaled_matmul", "a_quant_bit_size") else {}
        result: Tensor = tmo.scaled_matmul(rounded, weight, token_scale, scale, rows.dtype, bias, **bits)
        return result


class SmoothW8A8Linear(W8A8Linear):
    @classmethod
    def unsupported(cls, spec: contracts.LinearSpec) -> str | None:
        return _unsupported(spec, "smooth_quant_matmul")

    def prepare(self, weight: Tensor, scale: Tensor) -> Packed:
        """Adds smoothing factors of 1: the op needs them, and checkpoints have theirs folded in."""
        return weight, scale, scale.new_ones(self.spec.in_features)

    def _multiply(self, rows: Tensor, packed: Packed, bias: Tensor | None) -> Tensor:
        weight, scale, ones = packed
        rounded, token_scale = tmo.per_token_smooth_quantize(rows, smooth=ones)
        result: Tensor = tmo.smooth_quant_matmul(rounded, token_scale, weight, scale, rows.dtype, bias)
        return result


def signed_pairs(weight: Tensor) -> Tensor:
    """Packs values from 0 to 15 as signed ones that are 8 lower, the even input in a byte's low half."""
    signed = (weight + 8) % 16
    return (signed[..., 0::2] + signed[..., 1::2] * 16).view(torch.int8)


class _WeightOnly(RowProduct[SpecT]):
    """The product of 16-bit inputs. The first two packed tensors are the weight and its scales."""

    @classmethod
    def unsupported(cls, spec: SpecT) -> str | None:
        if isinstance(spec, contracts.GroupedSpec) and spec.group_size not in (*_GROUPS, spec.in_features):
            return f"scaled_matmul takes a scale by channel, or groups of {', '.join(map(str, _GROUPS))}"
        return _unsupported(spec, "scaled_matmul")

    def _multiply(self, rows: Tensor, packed: Packed, bias: Tensor | None) -> Tensor:
        weight, scales = packed[:2]
        if self.rounds_inputs:
            rows = self._inputs(rows.float(), *packed[1:]).to(rows.dtype)
        # Scales by channel have no axis of groups, and are float32.
        scales = scales.flatten().float() if scales.numel() == len(weight) else scales
        product: Tensor = tmo.scaled_matmul(
            rows, weight, None, scales, rows.dtype, bias, quant_bit_size=self.bits
        )
        return product


class StaticW8A8Linear(_WeightOnly[contracts.LinearSpec], contracts.StaticW8A8Linear):
    """Multiplies the rounded inputs in 16 bits, since the library's int8 inputs have no zero point."""


class W4A8Linear(_WeightOnly[contracts.GroupedSpec], contracts.W4A8Linear):
    """Multiplies the rounded inputs in 16 bits."""

    def prepare(self, weight: Tensor, scales: Tensor) -> Packed:
        return signed_pairs(weight), scales


class _WithOffsets(_WeightOnly[SpecT]):
    def prepare(self, weight: Tensor, zeros: Tensor, scales: Tensor) -> Packed:
        signed = signed_pairs(weight) if self.bits == 4 else (weight + 128).view(torch.int8)
        return signed, scales, offsets_of(zeros, scales, self.bits)

    def _multiply(self, rows: Tensor, packed: Packed, bias: Tensor | None) -> Tensor:
        return with_offsets(super()._multiply(rows, packed, bias), rows, packed[2])


class W4A16Linear(_WithOffsets[contracts.W4A16Spec], contracts.W4A16Linear):
    pass


class W8A16Linear(_WithOffsets[contracts.GroupedSpec], contracts.W8A16Linear):
    pass


KERNELS = (W8A8Linear, SmoothW8A8Linear, StaticW8A8Linear, W4A8Linear, W4A16Linear, W8A16Linear)
