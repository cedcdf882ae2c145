"""What data-parallel ranks must tell each other before a step."""

from __future__ import annotations

import torch
from vllm.distributed.parallel_state import get_dp_group

__all__ = ["exchange_token_counts"]


def exchange_token_counts(num_tokens: int, is_prefill: bool) -> tuple[list[int], bool]:
    """Returns each rank's number of tokens, and whether any prefills, from one collective on the host."""
    group = get_dp_group()
    table = torch.zeros(2, group.world_size, dtype=torch.int32)
    table[:, group.rank_in_group] = torch.tensor([num_tokens, is_prefill])
    torch.distributed.all_reduce(table, group=group.cpu_group)
    counts, prefills = table.tolist()
    return counts, any(prefills)
