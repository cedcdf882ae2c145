"""Gating, sorting tokens by expert, the grouped product, and putting tokens back."""

from __future__ import annotations

import torch
from torch import Tensor

from dlpatch.vendors.ascend.simulator.machine import Machine
from dlpatch.vendors.ascend.simulator.models.model import (
    A2_A3,
    EVERY_CHIP,
    FLOATS,
    Results,
    model,
    require,
    require_dtype,
    require_indices,
)


def _best(scores: Tensor, count: int) -> Tensor:
    """Returns the indices of the best scores. The lower index wins a tie."""
    return scores.argsort(dim=-1, descending=True, stable=True)[..., :count]


@model(A2_A3)
def npu_moe_gating_top_k_softmax(machine: Machine, x: Tensor, k: int) -> Results:
    require_dtype(machine.chip, FLOATS, x=x)
    require(x.dim() in (2, 3) and 0 < k <= min(x.shape[-1], 1024), "x has 2 or 3 axes, and k is 1 to 1024")
    scores = x.float().softmax(-1)
    experts = _best(scores, k)
    return (
        scores.gather(-1, experts),
        experts,
        torch.arange(experts.numel()).view(k, -1).T.reshape(experts.shape),
    )


@model(A2_A3)
def npu_moe_gating_top_k(
    machine: Machine,
    x: Tensor,
    k: int,
    *,
    bias: Tensor | None,
    k_group: int,
    group_count: int,
    group_select_mode: int,
    renorm: int,
    norm_type: int,
    out_flag: bool,
    routed_scaling_factor: float,
    eps: float,
) -> Results:
    require_dtype(machine.chip, FLOATS, x=x, bias=bias)
    require(
        x.dim() == 2 and (bias is None or bias.shape == x.shape[1:]), "x is [tokens, experts], bias [experts]"
    )
    require(group_count > 0 and x.shape[1] % group_count == 0, "group_count must divide the experts")
    size = x.shape[1] // group_count
    require(size > 2, "a group must have more than 2 experts")
    require(-(-size // 32) * 32 * group_count <= 2048, "groups padded to 32 must hold at most 2048 experts")
    require(1 <= k_group <= group_count and 1 <= k <= size * k_group, "k_group or k is out of range")
    require(renorm == 0 and {norm_type, group_select_mode} <= {0, 1}, "renorm is 0, and the modes 0 or 1")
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
    active_num: int,
    expert_num: int,
    expert_tokens_num_type: int,
    expert_tokens_num_flag: bool,
    quant_mode: int,
    active_expert_range: list[int],
) -> Results:
    require(quant_mode == -1, f"there is a model of quant_mode -1 only, not of {quant_mode}")
    require(expert_tokens_num_type in (0, 1), "there is a model of expert_tokens_num_type 0 and 1 only")
    require(active_num <= 0 or active_num >= expert_idx.numel(), "there is no model of dropping rows")
    require_dtype(machine.chip, FLOATS if machine.chip == "310P" else (*FLOATS, torch.int8), x=x)
    require(expert_idx.dtype is torch.int32 and len(expert_idx) == len(x), "expert_idx is int32 [tokens, k]")
    first, stop = active_expert_range or (0, expert_num)
    require(
        0 <= first < stop <= expert_num <= 10240, "the active experts must lie within expert_num <= 10240"
    )
    require_indices(expert_idx, expert_num, "expert_idx")
    experts = expert_idx.flatten().long()
    order = experts.argsort(stable=True)
    order = order[(first <= experts[order]) & (experts[order] < stop)]
    rows = torch.full((len(experts), x.shape[1]), torch.nan)
    rows[: len(order)] = x[order // expert_idx.shape[1]].float()
    places = torch.full_like(experts, -1).index_put_((order,), torch.arange(len(order)))
    counts = experts[order].bincount(minlength=stop)[first:]
    if machine.chip == "310P" or expert_tokens_num_type == 0:
        counts = counts.cumsum(0)
    return rows, places, counts if expert_tokens_num_flag else None


@model(EVERY_CHIP)
def npu_grouped_matmul(
    machine: Machine,
    x: list[Tensor],
    weight: list[Tensor],
    *,
    group_list: Tensor | None,
    split_item: int,
    group_type: int | None,
    group_list_type: int,
) -> Results:
    require(
        len(x) == len(weight) == 1 and group_type == 0,
        "there is a model of one x, one weight and group_type 0",
    )
    require(
        split_item in (2, 3) and group_list_type in (0, 1), "split_item is 2 or 3, group_list_type 0 or 1"
    )
    rows, matrices = x[0], weight[0]
    require_dtype(
        machine.chip, (torch.float16,) if machine.chip == "310P" else FLOATS, x=rows, weight=matrices
    )
    require(
        rows.dim() == 2 and matrices.dim() == 3 and rows.shape[1] == matrices.shape[1],
        "x is [M, K], weight [E, K, N]",
    )
    require(
        rows.is_contiguous() and (matrices.is_contiguous() or matrices.mT.is_contiguous()),
        "only weight may be transposed",
    )
    require(
        len(matrices) <= 1024 and max(matrices.shape[1:]) < 65536, "at most 1024 groups, and axes below 65536"
    )
    require(machine.chip != "310P" or matrices.shape[2] % 16 == 0, "N must be a multiple of 16")
    require(group_list is not None and group_list.dtype is torch.int64, "group_list must be an int64 tensor")
    assert group_list is not None
    require(group_list.shape == matrices.shape[:1], "group_list must have an entry for each group")
    counts = (group_list if group_list_type else group_list.diff(prepend=group_list.new_zeros(1))).tolist()
    require(
        min(counts) >= 0 and sum(counts) == len(rows), f"group_list must account for all {len(rows)} rows"
    )
    products = [
        part.float() @ matrix.float() if len(part) else torch.empty(0, matrix.shape[1], dtype=torch.float32)
        for part, matrix in zip(rows.split_with_sizes(counts), matrices, strict=True)
    ]
    return [torch.cat(products)]


@model(("A2",))
def npu_moe_finalize_routing(
    machine: Machine,
    expanded_permuted_rows: Tensor,
    skip1: Tensor | None,
    skip2: Tensor | None,
    bias: Tensor | None,
    scales: Tensor | None,
    expanded_src_to_dst_row: Tensor,
    export_for_source_row: Tensor | None,
    drop_pad_mode: int,
) -> Results:
    rows, places = expanded_permuted_rows, expanded_src_to_dst_row
    require(drop_pad_mode in (0, 2), "there is no model of dropping rows")
    require_dtype(machine.chip, FLOATS, rows=rows, skip1=skip1, skip2=skip2, bias=bias, scales=scales)
    require(skip1 is not None or skip2 is None, "skip2 needs skip1")
    require(places.dtype is torch.int32 and places.shape == rows.shape[:1], "the places are int32, one a row")
    require_indices(places, len(rows), "expanded_src_to_dst_row")
    choices = 1 if scales is None else scales.shape[1]
    chosen = rows[(places.view(-1, choices) if drop_pad_mode else places.view(choices, -1).T).long()].float()
    if bias is not None:
        require(export_for_source_row is not None, "a bias needs each row's expert")
        chosen += bias[export_for_source_row]
    total = (chosen if scales is None else chosen * scales[..., None]).sum(1)
    return [sum((skip for skip in (skip1, skip2) if skip is not None), total)]
