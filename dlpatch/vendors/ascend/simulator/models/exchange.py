"""The all-to-all ops around experts. Each rank's model meets those of the others in the communicator."""

from __future__ import annotations

import torch
from torch import Tensor

from dlpatch.vendors.ascend.simulator.machine import Machine
from dlpatch.vendors.ascend.simulator.models.model import A2_A3, Results, model, require, require_indices

_INFO_WIDTH = 128


def _meet(machine: Machine, name: str, ranks: int, rank: int, tp_ranks: int, *alike: int) -> None:
    """Requires that the call fits its communicator, and that all ranks have made the same one."""
    communicator = machine.communicators[name]
    require(tp_ranks <= 1, "there is no model of a TP group")
    require(
        (ranks, rank) == (communicator.group.size(), communicator.group.rank()),
        "ep_world_size and ep_rank_id must be those of the communicator",
    )
    calls = communicator.gathered(torch.tensor(alike))
    require(
        (calls == calls[0]).all(),
        f"the op, moe_expert_num, global_bs, k and the width must be alike on all ranks: {calls.tolist()}",
    )


def _padded(rows: Tensor, count: int, value: float) -> Tensor:
    return torch.cat((rows, rows.new_full((count - len(rows), *rows.shape[1:]), value)))


@model(A2_A3)
def npu_moe_distribute_dispatch_v2(
    machine: Machine,
    x: Tensor,
    expert_ids: Tensor,
    group_ep: str,
    ep_world_size: int,
    ep_rank_id: int,
    moe_expert_num: int,
    *,
    group_tp: str,
    tp_world_size: int,
    global_bs: int,
    expert_token_nums_type: int,
    comm_alg: str,
) -> Results:
    """The order within an expert's rows is not promised, so they come last first."""
    k, total = expert_ids.shape[1], global_bs or len(x) * ep_world_size
    _meet(
        machine, group_ep, ep_world_size, ep_rank_id, tp_world_size, 0, moe_expert_num, total, k, x.shape[1]
    )
    gathered, busiest = machine.communicators[group_ep].gathered, total // ep_world_size
    tokens = gathered(_padded(x, busiest, torch.nan)).flatten(0, 1)
    experts = gathered(_padded(expert_ids, busiest, -1)).flatten().long()
    require(comm_alg != "hierarchy", "there is no model of the hierarchy")
    require_indices(expert_ids, moe_expert_num, "expert_ids")
    require(expert_ids.sort().values.diff().all(), "a token must not name an expert twice")

    held = moe_expert_num // ep_world_size
    order = experts.flip(0).argsort(stable=True).neg() + len(experts) - 1
    order = order[experts[order] // held == ep_rank_id]
    own, room = experts[order] % held, total * min(held, k)
    counts = own.bincount(minlength=held)
    origins = torch.zeros(room, _INFO_WIDTH, dtype=torch.int32)
    origins[: len(order), 0] = order
    by_sender = (own * ep_world_size + order // (busiest * k)).bincount(minlength=moe_expert_num)
    return (
        _padded(tokens[order // k], room, torch.nan),
        None,
        origins.flatten(),
        counts if expert_token_nums_type else counts.cumsum(0),
        by_sender.cumsum(0),
    )


@model(A2_A3)
def npu_moe_distribute_combine_v2(
    machine: Machine,
    expand_x: Tensor,
    expert_ids: Tensor,
    assist_info_for_combine: Tensor,
    ep_send_counts: Tensor,
    expert_scales: Tensor,
    group_ep: str,
    ep_world_size: int,
    ep_rank_id: int,
    moe_expert_num: int,
    *,
    tp_send_counts: Tensor | None,
    expand_scales: Tensor | None,
    group_tp: str,
    tp_world_size: int,
    global_bs: int,
    comm_alg: str,
) -> Results:
    """Only a TP group reads `tp_send_counts`, and only the hierarchy `expand_scales`."""
    (tokens, k), width = expert_ids.shape, expand_x.shape[1]
    total = global_bs or tokens * ep_world_size
    _meet(machine, group_ep, ep_world_size, ep_rank_id, tp_world_size, 1, moe_expert_num, total, k, width)
    gathered, room = machine.communicators[group_ep].gathered, total * min(moe_expert_num // ep_world_size, k)
    origins = assist_info_for_combine[::_INFO_WIDTH][: int(ep_send_counts[moe_expert_num - 1])]
    places = gathered(_padded(origins, room, -1)).flatten() - ep_rank_id * (total // ep_world_size) * k
    rows = gathered(expand_x[:room]).flatten(0, 1)
    require(comm_alg != "hierarchy", "there is no model of the hierarchy")
    is_own = (places >= 0) & (places < tokens * k)
    require(
        int(is_own.sum()) == tokens * k, "each row that was sent must come back, or the op waits for ever"
    )
    returned = rows[is_own][places[is_own].argsort()].float().view(tokens, k, width)
    return [(returned * expert_scales[..., None]).sum(1)]
