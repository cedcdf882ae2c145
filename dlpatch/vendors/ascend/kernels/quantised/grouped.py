"""The grouped product in each format of weights. Each group of rows has a matrix of its own."""

from __future__ import annotations

from math import lcm
from typing import Any, ClassVar

import torch
import torch_npu
from torch import Tensor
from torch.nn import functional

from dlpatch.kernels import contracts as ops
from dlpatch.kernels.op import Packed, Spec
from dlpatch.vendors.ascend.kernels.moe import BY_ROWS, COUNTS, ONE_RESULT, too_old_for_310p
from dlpatch.vendors.ascend.kernels.nz import in_nz
from dlpatch.vendors.ascend.kernels.quantised import packing
from dlpatch.vendors.ascend.kernels.support import limits, unsupported

__all__ = ["GroupedProduct", "product_for"]

Rules = list[tuple[bool, str]]
_W4A8_ALIGNMENT = 64
_W4A8_MAX_INPUTS = 18432


class GroupedProduct:
    """The product of one linear contract. A `group` of None is a scale by channel."""

    contract: ClassVar[type[ops.QuantisedLinear[Any]]]
    op = "npu_grouped_matmul"
    #: Whether it takes rows in int8, each with its step.
    takes_int8 = False

    def __init__(self, dtype: torch.dtype, group: int | None) -> None:
        self._dtype, self._group = dtype, group

    def unsupported(self, spec: Spec, *sizes: tuple[int, int]) -> str | None:
        """Returns why matrices with these inputs and outputs cannot be multiplied."""
        rules = [rule for size in sizes for rule in self.rules(*size)]
        return unsupported(spec, self.op, *rules) or too_old_for_310p()

    def rules(self, inputs: int, outputs: int) -> Rules:
        """Says what the op takes in this format, and whether matrices of that size are so."""
        return []

    def prepare(self, *unpacked: Tensor) -> Packed:
        """Packs the contract's arguments of `prepare`, which have the matrices on an added first axis."""
        raise NotImplementedError

    def __call__(self, rows: Tensor, steps: Tensor | None, counts: Tensor, packed: Packed) -> Tensor:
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
    takes_int8 = True

    def prepare(self, *unpacked: Tensor) -> Packed:
        weight, scale = unpacked
        return weight.mT.contiguous(), scale.bfloat16() if self._dtype is torch.bfloat16 else scale

    def __call__(self, rows: Tensor, steps: Tensor | None, counts: Tensor, packed: Packed) -> Tensor:
        return self._of_integers(rows, steps, counts, in_nz(packed[0]), *packed[1:3])


class RoundingW8A8Product(GroupedProduct):
    """310P's product, which rounds its float16 rows itself. The counts are cumulative."""

    contract = ops.W8A8Linear
    op = "npu_quant_grouped_matmul_dequant"

    def rules(self, inputs: int, outputs: int) -> Rules:
        return [(inputs % 16 == outputs % 16 == 0, "sizes that are a multiple of 16")]

    def prepare(self, *unpacked: Tensor) -> Packed:
        return tuple(part.contiguous() for part in unpacked)

    def __call__(self, rows: Tensor, steps: Tensor | None, counts: Tensor, packed: Packed) -> Tensor:
        weight, scale = packed
        product: Tensor = torch_npu.npu_quant_grouped_matmul_dequant(
            rows,
            in_nz(weight) if limits().rounding_product_takes_nz else weight,
            scale,
            counts,
            quant_mode="pertoken",
        )
        return product


class StaticW8A8Product(W8A8Product):
    """The last two of its packed tensors are each matrix's step and zero point for the inputs."""

    contract = ops.StaticW8A8Linear

    def prepare(self, *unpacked: Tensor) -> Packed:
        weight, scale, step, zero = unpacked
        correction = packing.zero_correction(weight, zero)
        return *super().prepare(weight, scale), correction, step.flatten(), zero.flatten().int()


class W4A8Product(GroupedProduct):
    contract = ops.W4A8Linear
    takes_int8 = True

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


def product_for(contract: str, dtype: torch.dtype, group: int | None) -> GroupedProduct | None:
    """Returns this chip's product for the linear contract of that name, if it has one."""
    products = W8A8Product, StaticW8A8Product, W4A8Product, W4A16Product, W8A16Product
    on_chip = products if limits().groups_quantised else (RoundingW8A8Product,)
    return next((product(dtype, group) for product in on_chip if product.contract.name == contract), None)
