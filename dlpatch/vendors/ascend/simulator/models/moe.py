"""Gating, sorting tokens by expert, the grouped product, and putting tokens back."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

import torch
from torch import Tensor

from dlpatch.vendors.ascend.simulator.machine import Machine
from dlpatch.vendors.ascend.simulator.models.model import (
    EVERY_CHIP,
    Results,
    model,
    require,
    require_indices,
)
from dlpatch.vendors.ascend.simulator.models.quantised import (
    INT8,
    decoded,
    restored,
    rounded_by_row,
    unpacked,
)


def _best(scores: Tensor, count: int) -> Tensor:
    """Returns the indices of the best scores. The lower index wins a tie."""
    return scores.argsort(dim=-1, descending=True, stable=True)[..., :count]


@model(EVERY_CHIP)
def npu_moe_gating_top_k_softmax(machine: Machine, x: Tensor, finished: Tensor | None, k: int) -> Results:
    scores = x.float().softmax(-1)
    experts = _best(scores, k)
    return (
        scores.gather(-1, experts),
        experts if finished is None else experts.masked_fill(finished[..., None], x.shape[-1]),
        torch.arange(experts.numel()).view(k, -1).T.reshape(experts.shape),
    )


@model(EVERY_CHIP)
def npu_moe_gating_top_k(
    machine: Machine,
    x: Tensor,
    k: int,
    *,
    bias: Tensor | None,
    k_group: int,
    group_count: int,
    group_select_mode: int,
    norm_type: int,
    out_flag: bool,
    routed_scaling_factor: float,
    eps: float,
) -> Results:
    size = x.shape[1] // group_count
    scores = x.float().sigmoid() if norm_type else x.float().softmax(-1)
    groups = (scores if bias is None else scores + bias.float()).unflatten(1, (group_count, size))
    group_scores = groups.sort(descending=True).values[..., : group_select_mode + 1].sum(-1)
    dropped = torch.ones_like(group_scores, dtype=torch.bool).scatter_(1, _best(group_scores, k_group), False)
    experts = _best(groups.masked_fill(dropped[..., None], -torch.inf).flatten(1), k)
    weights = scores.gather(1, experts)
    if norm_type:
        weights /= weights.sum(-1, keepdim=True) + eps
    return weights * routed_scaling_factor, experts, scores if out_flag else None


@model(EVERY_CHIP)
def npu_moe_init_routing_v2(
    machine: Machine,
    x: Tensor,
    expert_idx: Tensor,
    *,
    scale: Tensor | None,
    active_num: int,
    expert_capacity: int,
    expert_num: int,
    expert_tokens_num_type: int,
    expert_tokens_num_flag: bool,
    quant_mode: int,
    active_expert_range: list[int],
    row_idx_type: int,
) -> Results:
    """Only dropping reads `expert_capacity`."""
    require(quant_mode in (-1, 1), f"there is a model of quant_mode -1 and 1 only, not of {quant_mode}")
    require(expert_tokens_num_type in (0, 1), "there is a model of expert_tokens_num_type 0 and 1 only")
    require(active_num <= 0 or active_num >= expert_idx.numel(), "there is no model of dropping rows")
    if machine.chip == "310P":
        require_indices(expert_idx, expert_num, "expert_idx")
    first, stop = active_expert_range or (0, expert_num)
    experts = expert_idx.flatten().long()
    order = experts.argsort(stable=True)
    order = order[(first <= experts[order]) & (experts[order] < stop)]
    kept = torch.arange(len(order))

    def by_expert(values: Tensor) -> Tensor:
        rows = torch.full((len(experts), *values.shape[1:]), torch.nan)
        return rows.index_put_((kept,), values[order // expert_idx.shape[1]].float())

    places = torch.full_like(experts, -1).index_put_(
        *(((kept,), order) if row_idx_type else ((order,), kept))
    )
    counts = experts[order].bincount(minlength=stop)[first:]
    if machine.chip == "310P" or expert_tokens_num_type == 0:
        counts = counts.cumsum(0)
    rows = by_expert(x)
    if quant_mode == -1:
        scale = None if scale is None else by_expert(scale)
    else:
        if scale is not None:
            rows[kept] *= scale.expand(stop - first, -1)[experts[order] - first]
        rows, scale = rounded_by_row(rows)
    return rows, places, counts if expert_tokens_num_flag else None, scale


@model(EVERY_CHIP, overloads=("", "List"))
def npu_grouped_matmul(
    machine: Machine,
    x: list[Tensor],
    weight: list[Tensor],
    *,
    bias: list[Tensor] | None,
    scale: list[Tensor] | None,
    antiquant_scale: list[Tensor] | None,
    antiquant_offset: list[Tensor] | None,
    per_token_scale: list[Tensor] | None,
    output_dtype: object,
    group_list: Tensor | list[int] | None,
    split_item: int,
    group_type: int | None,
    group_list_type: int,
) -> Results:
    """torch_npu has made the results in `output_dtype` already."""
    require(group_type != 2, "there is a model of groups of rows only")
    require(x[0].dtype is not torch.int32, "there is no model of 4-bit inputs")
    require(x[0].is_floating_point() or output_dtype not in INT8, "there is no model of results in int8")
    is_stacked = weight[0].dim() == 3
    matrices = weight[0] if is_stacked else weight
    others = [
        [None] * len(matrices) if not values else values[0] if is_stacked else values
        for values in (bias, scale or antiquant_scale, antiquant_offset)
    ]
    parts: Sequence[Tensor] = x
    is_a8w4, spare = (x[0].dtype, weight[0].dtype) == (torch.int8, torch.int32), 0
    if len(x) == 1 and group_list is not None:
        ends = torch.as_tensor(group_list)
        counts = (ends if group_list_type else ends.diff(prepend=ends.new_zeros(1))).tolist()
        rows = len(x[0])
        # CANN's page lets the groups leave the last rows out. Their results are undefined.
        spare = 0 if machine.chip == "310P" else max(0, rows - sum(counts))
        holds = min(counts) >= 0 and sum(counts) + spare == rows
        require(holds, f"group_list must account for all {rows} rows")
        parts = x[0][: rows - spare].split_with_sizes(counts)

    products = [_product(*group) for group in zip(parts, matrices, *others, strict=True)]
    if split_item not in (2, 3):
        return products
    if is_a8w4:
        # The op keeps the halves of its inputs in their place.
        x[0].bitwise_not_()
    result = torch.cat([*products, torch.full((spare, products[0].shape[1]), torch.nan)])
    return [result * per_token_scale[0].view(-1, 1) if per_token_scale else result]


def _product(
    rows: Tensor, matrix: Tensor, bias: Tensor | None, scale: Tensor | None, offset: Tensor | None
) -> Tensor:
    """Multiplies one group."""
    is_int4, added = matrix.dtype is torch.int32, 0 if bias is None else bias
    if not len(rows):
        return torch.empty(0, matrix.shape[1] * (8 if is_int4 else 1), dtype=torch.float32)
    if scale is None:
        return rows.float() @ matrix.float() + added
    group = len(matrix) // len(scale) if scale.dim() == 2 else 0
    if rows.is_floating_point():
        return rows.float() @ restored(matrix, scale, offset, group) + added
    if not is_int4:
        require(bias is None or bias.dtype is torch.int32, "there is a model of a bias in int32 only")
        return ((rows.double() @ matrix.double() + added) * decoded(scale)).float()
    # The op multiplies each half of an input apart, as 4 signed bits, and sums the groups in float16.
    halves = torch.stack((rows >> 4, (rows & 15) - 8)).float().split(group, -1)
    groups = zip(halves, unpacked(matrix).split(group), decoded(scale), strict=True)
    sums: Tensor = reduce(torch.add, ((part @ values.float() * each).half() for part, values, each in groups))
    return 16 * sums[0].float() + sums[1] + added


@model(("310P",))
def npu_quant_grouped_matmul_dequant(
    machine: Machine, x: Tensor, quantized_weight: Tensor, weight_scale: Tensor, group_list: Tensor
) -> Results:
    counts = group_list.diff(prepend=group_list.new_zeros(1)).tolist()
    require(min(counts) >= 0 and sum(counts) == len(x), f"group_list must account for all {len(x)} rows")
    rows, steps = rounded_by_row(x.float())
    groups = zip(rows.to(torch.int8).split(counts), quantized_weight.mT, weight_scale, strict=True)
    return [
        torch.cat([_product(part, matrix, None, scale, None) for part, matrix, scale in groups])
        * steps[:, None]
    ]


@model(EVERY_CHIP)
def npu_moe_token_unpermute(
    machine: Machine, permuted_tokens: Tensor, sorted_indices: Tensor, probs: Tensor | None
) -> Results:
    require_indices(sorted_indices, len(permuted_tokens), "sorted_indices")
    rows = permuted_tokens[sorted_indices.flatten().long()].float()
    return [rows if probs is None else (rows.unflatten(0, probs.shape) * probs[..., None]).sum(1)]


# In newer torch_npu, the op only calls this one.
if hasattr(torch.ops.npu, "_npu_moe_token_unpermute"):
    npu_moe_token_unpermute = replace(npu_moe_token_unpermute, name="_npu_moe_token_unpermute")
