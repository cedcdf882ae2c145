"""Quantisation and quantised products. Packing to 4 bits needs no model: torch_npu does it on the host."""

from __future__ import annotations

import torch
from torch import Tensor

from dlpatch.vendors.ascend.simulator.machine import Machine
from dlpatch.vendors.ascend.simulator.models.model import (
    A2_A3,
    EVERY_CHIP,
    HALVES,
    Results,
    model,
    require,
    require_dtype,
)

#: Newer schemas declare a dtype as its number.
_DTYPE_NUMBERS: dict[object, torch.dtype] = {5: torch.float16, 15: torch.bfloat16}


@model(A2_A3)
def npu_dynamic_quant(machine: Machine, input: Tensor, *, smooth_scales: Tensor | None) -> Results:
    require_dtype(machine.chip, HALVES, input=input, smooth_scales=smooth_scales)
    require(input.dim() > 1, "the input must have at least two axes")
    values = input.float() if smooth_scales is None else input.float() * smooth_scales.float()
    scale = values.abs().amax(-1) / 127
    return (values / scale[..., None]).nan_to_num().round(), scale


@model(EVERY_CHIP)
def npu_quant_matmul(
    machine: Machine,
    x1: Tensor,
    x2: Tensor,
    scale: Tensor,
    *,
    pertoken_scale: Tensor | None,
    bias: Tensor | None,
    output_dtype: object,
) -> Results:
    result_dtype = _DTYPE_NUMBERS.get(output_dtype, output_dtype)
    results = HALVES[:1] if machine.chip == "310P" else HALVES
    require(
        result_dtype in results, f"there is a model of output_dtype {results} only, and the default is int8"
    )
    require_dtype(machine.chip, (torch.int8,), x1=x1, x2=x2)
    require(
        x1.numel() and x2.numel() and x1.dim() >= 2 and x2.dim() >= 2, "x1 and x2 are matrices, not empty"
    )
    require(x1.shape[-1] == x2.shape[-2] and max(x2.shape[-2:]) <= 65535, "x2 is [K, N], both at most 65535")
    require(scale.shape in ((1,), x2.shape[-1:]), "scale must be [1] or [N]")
    narrow_result = result_dtype is torch.float16
    require_dtype(
        machine.chip, (torch.float32,) if narrow_result else (torch.float32, torch.bfloat16), scale=scale
    )
    product = x1.double() @ x2.double()
    if bias is not None:
        require(bias.shape == x2.shape[-1:], "there is a model of a bias of [N] only")
        floats = () if narrow_result and pertoken_scale is None else (torch.bfloat16, torch.float32)
        require_dtype(machine.chip, (torch.int32, *floats), bias=bias)
    if bias is not None and bias.dtype is torch.int32:
        product, bias = product + bias, None
    product = product * scale
    if pertoken_scale is not None:
        require(machine.chip != "310P", "there is no pertoken_scale")
        require(
            pertoken_scale.dtype is torch.float32 and pertoken_scale.shape == x1.shape[-2:-1],
            "pertoken_scale is float32 [M]",
        )
        product = product * pertoken_scale[:, None]
    return [product if bias is None else product + bias]


def _unpacked(weight: Tensor) -> Tensor:
    """Unpacks eight signed values from each int32, the lowest bits first."""
    nibbles = weight[..., None] >> torch.arange(0, 32, 4, dtype=torch.int32) & 15
    return ((nibbles ^ 8) - 8).flatten(-2)


@model(EVERY_CHIP)
def npu_weight_quant_batchmatmul(
    machine: Machine,
    x: Tensor,
    weight: Tensor,
    antiquant_scale: Tensor,
    antiquant_offset: Tensor | None,
    bias: Tensor | None,
    antiquant_group_size: int,
) -> Results:
    require_dtype(
        machine.chip, HALVES, x=x, antiquant_scale=antiquant_scale, antiquant_offset=antiquant_offset
    )
    require_dtype(
        machine.chip, (torch.int8,) if machine.chip == "310P" else (torch.int8, torch.int32), weight=weight
    )
    require_dtype(machine.chip, (torch.float32 if x.dtype is torch.bfloat16 else torch.float16,), bias=bias)
    require(x.dim() == weight.dim() == 2 and x.numel(), "x and weight are matrices, not empty")
    require(x.is_contiguous() or x.T.is_contiguous(), "x must be contiguous or transposed")
    if weight.dtype is torch.int32:
        weight = _unpacked(weight) if weight.is_contiguous() else _unpacked(weight.T).T
    inputs, outputs = weight.shape
    require(x.shape[1] == inputs and max(weight.shape) <= 65535, "weight is [K, N], both at most 65535")
    group = antiquant_group_size
    require(group == 0 or (group % 32 == 0 and 32 <= group < inputs), "a group is a multiple of 32 below K")
    shapes = [(-(-inputs // group), outputs)] if group else [(1,), (1, 1), (outputs,), (1, outputs)]
    require(antiquant_scale.shape in shapes, f"antiquant_scale must be one of {shapes}")

    def for_each_input(values: Tensor) -> Tensor:
        return values.float().repeat_interleave(group, 0)[:inputs] if group else values.float()

    restored = weight.float()
    if antiquant_offset is not None:
        require(antiquant_offset.shape == antiquant_scale.shape, "the offset must have the scale's shape")
        restored += for_each_input(antiquant_offset)
    product = x.float() @ (restored * for_each_input(antiquant_scale))
    return [product if bias is None else product + bias]
