"""Quantisation and quantised products."""

from __future__ import annotations

import torch
from torch import Tensor

from dlpatch.vendors.ascend.simulator.machine import Machine
from dlpatch.vendors.ascend.simulator.models.model import A2_A3, EVERY_CHIP, Results, model, require

#: Newer schemas declare a dtype as its number.
INT8 = (None, 1, torch.int8)
_HALVES = (5, 15, torch.float16, torch.bfloat16)


@model(EVERY_CHIP)
def npu_dynamic_quant(
    machine: Machine,
    input: Tensor,
    *,
    smooth_scales: Tensor | None,
    group_index: Tensor | None,
    dst_type: object,
) -> Results:
    require(dst_type in INT8, "there is a model of dst_type int8 only")
    if smooth_scales is not None and group_index is not None:
        groups = torch.searchsorted(group_index, torch.arange(input[..., 0].numel()), right=True)
        smooth_scales = smooth_scales[groups].view(input.shape)
    return rounded_by_row(input.float() if smooth_scales is None else input.float() * smooth_scales.float())


def rounded_by_row(values: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the values as whole numbers up to 127, and each row's step."""
    scale = values.abs().amax(-1) / 127
    return (values / scale[..., None]).nan_to_num().round(), scale


@model(EVERY_CHIP)
def npu_quantize(
    machine: Machine,
    input: Tensor,
    scales: Tensor,
    zero_points: Tensor | None,
    dtype: object,
    axis: int,
    div_mode: bool,
) -> Results:
    is_int4 = dtype in (16, torch.quint4x2)
    require(is_int4 or dtype in (*INT8, 12, torch.qint8), "there is a model of int8 and int4 only")
    require(div_mode or scales.dim() == 1, "there is no model of scales with several axes")
    axis = axis if div_mode else min(axis, -1)
    values, zeros = input.float().movedim(axis, -1), 0 if zero_points is None else zero_points
    values = (values / scales).round_().add_(zeros) if div_mode else (values * scales).add_(zeros).round_()
    values = values.movedim(-1, axis)
    if not is_int4:
        return [values.clamp_(-128, 127)]
    nibbles = values.clamp_(-8, 7).to(torch.int8) & 15
    return [(nibbles[..., 0::2] | nibbles[..., 1::2] << 4).view(torch.int32)]


@model(A2_A3)
def npu_dequant_swiglu_quant(
    machine: Machine,
    x: Tensor,
    *,
    weight_scale: Tensor | None,
    activation_scale: Tensor | None,
    quant_scale: Tensor | None,
    group_index: Tensor | None,
    activate_left: bool,
    quant_mode: int,
) -> Results:
    require(quant_mode == 1, "there is a model of quant_mode 1 only")
    counts = torch.tensor([x[..., 0].numel()]) if group_index is None else group_index
    values = x.float().flatten(0, -2)
    require(int(counts.sum()) == len(values), "group_index must account for all the rows")

    def for_each_row(scales: Tensor) -> Tensor:
        return scales.float().view(len(counts), -1).repeat_interleave(counts, 0)

    if x.dtype is torch.int32 and weight_scale is not None:
        values *= for_each_row(weight_scale)
        values *= 1 if activation_scale is None else activation_scale.view(-1, 1)
    left, right = values.chunk(2, -1)
    gates, others = (left, right) if activate_left else (right, left)
    values = gates * gates.sigmoid() * others * (1 if quant_scale is None else for_each_row(quant_scale))
    return rounded_by_row(values.view(*x.shape[:-1], -1))


def decoded(scale: Tensor) -> Tensor:
    """Returns a scale as floats. Of an int64, the matrix unit reads the first 19 bits of its low half."""
    return scale.float() if scale.is_floating_point() else (scale.int() & -8192).view(torch.float32)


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
    require(output_dtype in _HALVES, "there is a model of 16-bit results only, and the default is int8")
    require(x2.dtype is torch.int8, "there is no model of 4-bit arguments")
    product = x1.double() @ x2.double()
    if bias is not None and bias.dtype is torch.int32:
        product, bias = product + bias, None
    product = product * decoded(scale)
    if pertoken_scale is not None:
        product = product * pertoken_scale[:, None]
    return [product if bias is None else product + bias]


def unpacked(weight: Tensor) -> Tensor:
    """Unpacks eight signed values from each int32 of a matrix, along its dense axis, lowest bits first."""
    if weight.dtype is not torch.int32:
        return weight
    if not weight.is_contiguous():
        return unpacked(weight.T.contiguous()).T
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
    product = x.float() @ restored(weight, antiquant_scale, antiquant_offset, antiquant_group_size)
    return [product if bias is None else product + bias]


def restored(weight: Tensor, scale: Tensor, offset: Tensor | None, group: int) -> Tensor:
    """Returns the matrix that a weight-only product multiplies by. A `group` of 0 is a scale by channel."""
    values = unpacked(weight).float()

    def for_each_input(each: Tensor) -> Tensor:
        return each.float().repeat_interleave(group, 0)[: len(values)] if group else each.float()

    if offset is not None:
        values += for_each_input(offset)
    # The weights reach the matrix unit in the scale's dtype. In float16 the vector unit rounds the sum too.
    values = values.half() if scale.dtype is torch.float16 else values
    return (values * for_each_input(scale)).to(scale.dtype).float()
