"""Quantisation and quantised products. Packing to 4 bits needs no model: torch_npu does it on the host."""

from __future__ import annotations

import torch
from torch import Tensor

from dlpatch.vendors.ascend.simulator.machine import Machine
from dlpatch.vendors.ascend.simulator.models.model import EVERY_CHIP, Results, model, require

#: Newer schemas declare a dtype as its number.
_INT8 = (None, 1, torch.int8)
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
    require(dst_type in _INT8, "there is a model of dst_type int8 only")
    if smooth_scales is not None and group_index is not None:
        groups = torch.searchsorted(group_index, torch.arange(input[..., 0].numel()), right=True)
        smooth_scales = smooth_scales[groups].view(input.shape)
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
    require(output_dtype in _HALVES, "there is a model of 16-bit results only, and the default is int8")
    require(x2.dtype is torch.int8 and scale.is_floating_point(), "there is no model of packed arguments")
    product = x1.double() @ x2.double()
    if bias is not None and bias.dtype is torch.int32:
        product, bias = product + bias, None
    product = product * scale
    if pertoken_scale is not None:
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
    if weight.dtype is torch.int32:
        weight = _unpacked(weight) if weight.is_contiguous() else _unpacked(weight.T).T
    group = antiquant_group_size

    def for_each_input(values: Tensor) -> Tensor:
        return values.float().repeat_interleave(group, 0)[: len(weight)] if group else values.float()

    restored = weight.float()
    if antiquant_offset is not None:
        restored += for_each_input(antiquant_offset)
    # The weights reach the matrix unit in x's dtype. In float16 the vector unit rounds the sum as well.
    restored = restored.half() if x.dtype is torch.float16 else restored
    product = x.float() @ (restored * for_each_input(antiquant_scale)).to(x.dtype).float()
    return [product if bias is None else product + bias]
