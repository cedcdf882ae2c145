"""The grouped product in each format of weights. Each group of rows has a matrix of its own."""

from __future__ import annotations

from math import lcm
from typing import Any, ClassVar

import torch
import torch_npu
from torch import Tensor
from torch.nn import functional

from dlpatch.kernels import contracts as ops
from dlpatch.kernels.op import Packed
from dlpatch.vendors.ascend.kernels.moe import BY_ROWS, COUNTS, ONE_RESULT
from dlpatch.vendors.ascend.kernels.nz import in_nz
from dlpatch.vendors.ascend.kernels.quantised import packing

__all__ = ["PRODUCTS", "GroupedProduct", "W4A8Product"]

Rules = list[tuple[bool, str]]
_W4A8_ALIGNMENT = 64
_W4A8_MAX_INPUTS = 18432


class GroupedProduct:
    """The product of one linear contract. A `group` of None is a scale by channel."""

    contract: ClassVar[type[ops.QuantisedLinear[Any]]]

    def __init__(self, dtype: torch.dtype, group: int | None) -> None:
        self._dtype, self._group = dtype, group

    def rules(self, inputs: int, outputs: int) -> Rules:
        """Says what the op takes in this format, and whether matrices of that size are so."""
        return []

    def prepare(self, *unpacked: Tensor) -> Packed:
        """Packs the contract's arguments of `prepare`, which have the matrices on an added first axis."""
        raise NotImplementedError

    def __call__(self, rows: Tensor, steps: Tensor | None, counts: Tensor, packed: Packed) -> Tensor:
        """Multiplies. If the contract rounds its inputs, the rows are int8 and each has its step."""
        raise NotImplementedError

    def _int4_rules(self, outputs: int) -> Rules:
        return [
            (outputs % 8 == 0, f"a multiple of 8 outputs, not {outputs}"),
            ((self._group or 0) % 32 == 0, f"groups that are a multiple of 32, not {self._group}"),
        ]

    def _of_integers(
        self, rows: Tensor, steps: Tensor | None, counts: Tensor, weight: Tensor, scale: Tensor, *bias: Tensor
    ) -> Tensor:
        products: list[Tensor] = torch_npu.npu_grouped_matmul(
            [rows],
            [weight],
            scale=[scale],
            bias=list(bias) or None,
            per_token_scale=[steps],
            group_list=counts,
            split_item=ONE_RESULT,
            group_type=BY_ROWS,
            group_list_type=COUNTS,
            output_dtype=self._dtype,
        )
        return products[0]


class W8A8Product(GroupedProduct):
    contract: ClassVar[type[ops.QuantisedLinear[Any]]] = ops.W8A8Linear

    def prepare(self, *unpacked: Tensor) -> Packed:
        weight, scale = unpacked
        return weight.mT.contiguous(), scale.bfloat16() if self._dtype is torch.bfloat16 else scale

    def __call__(self, rows: Tensor, steps: Tensor | None, counts: Tensor, packed: Packed) -> Tensor:
        return self._of_integers(rows, steps, counts, in_nz(packed[0]), *packed[1:3])


class StaticW8A8Product(W8A8Product):
    """The last two of its packed tensors are each matrix's step and zero point for the inputs."""

    contract = ops.StaticW8A8Linear

    def prepare(self, *unpacked: Tensor) -> Packed:
        weight, scale, step, zero = unpacked
        correction = packing.zero_correction(weight, zero)
        return *super().prepare(weight, scale), correction, step.flatten(), zero.flatten().int()


class W4A8Product(GroupedProduct):
    contract = ops.W4A8Linear

    def rules(self, inputs: int, outputs: int) -> Rules:
        fits = self._padded(inputs) <= _W4A8_MAX_INPUTS
        return [*self._int4_rules(outputs), (fits, f"at most {_W4A8_MAX_INPUTS} inputs for 4-bit weights")]

    def prepare(self, *unpacked: Tensor) -> Packed:
        weight, scales = unpacked[0], packing.in_19_bits(unpacked[1])
        # The op splits each input into two halves of 4 bits, which together are 8 too low.
        sums = (weight.unflatten(-1, (scales.shape[-1], -1)).float() - 8).sum(-1)
        bias = 8 * (sums * scales).sum(-1)
        if missing := self._padded(weight.shape[-1]) - weight.shape[-1]:
            weight = functional.pad(weight, (0, missing), value=8)
            scales = functional.pad(scales, (0, missing // self._group)) if self._group else scales
        return packing.int4_by_input(weight), packing.as_int64(scales.mT), bias

    def __call__(self, rows: Tensor, steps: Tensor | None, counts: Tensor, packed: Packed) -> Tensor:
        if missing := packed[0].shape[1] - rows.shape[1]:
            rows = functional.pad(rows, (0, missing))
        return self._of_integers(rows, steps, counts, *packed)

    def _padded(self, inputs: int) -> int:
        return inputs + -inputs % lcm(_W4A8_ALIGNMENT, self._group or 1)


class _WeightOnlyProduct(GroupedProduct):
    def prepare(self, *unpacked: Tensor) -> Packed:
        weight, zeros, scales = unpacked
        weight, scales, offsets = packing.weight_only(weight, zeros, scales, self.contract.bits)
        # Scales by channel have no axis of groups.
        return weight, scales.squeeze(1), offsets.squeeze(1)

    def __call__(self, rows: Tensor, steps: Tensor | None, counts: Tensor, packed: Packed) -> Tensor:
        weight, scales, offsets = packed
        products: list[Tensor] = torch_npu.npu_grouped_matmul(
            [rows],
            [weight],
            antiquant_scale=[scales],
            antiquant_offset=[offsets],
            group_list=counts,
            split_item=ONE_RESULT,
            group_type=BY_ROWS,
            group_list_type=COUNTS,
        )
        return products[0]


class W4A16Product(_WeightOnlyProduct):
    contract = ops.W4A16Linear

    def rules(self, inputs: int, outputs: int) -> Rules:
        return self._int4_rules(outputs)


class W8A16Product(_WeightOnlyProduct):
    contract = ops.W8A16Linear

    def rules(self, inputs: int, outputs: int) -> Rules:
        return [(self._group in (None, inputs), "8-bit weights with a scale by channel only")]


#: By the name of the contract.
PRODUCTS = {
    product.contract.name: product
    for product in (W8A8Product, StaticW8A8Product, W4A8Product, W4A16Product, W8A16Product)
}
