"""The stand-in for Ergo's strict thinking, which lets no special token but its end into a reasoning block."""

from __future__ import annotations

import torch
from torch import Tensor

from dlpatch.engines.vllm.stand_ins.step import known

__all__ = ["apply_strict_thinking"]


def apply_strict_thinking(
    logits: Tensor,
    all_token_ids: Tensor,
    total_len: Tensor,
    prompt_len: Tensor,
    scanned: Tensor,
    closed: Tensor,
    expanded_idx_mapping: Tensor,
    expanded_local_pos: Tensor,
    input_ids: Tensor,
    pos: Tensor,
    end_id: int,
    excluded_ids: Tensor,
) -> None:
    states, ends = expanded_idx_mapping, total_len[expanded_idx_mapping]
    tokens = all_token_ids[:, : known.longest][states]
    columns = torch.arange(tokens.shape[1], device=tokens.device)
    is_new = (columns >= scanned[states, None]) & (columns < ends[:, None])
    has_ended = closed[states] | ((tokens == end_id) & is_new).any(1)
    closed[states], scanned[states] = has_ended, ends

    # A draft may end the block too, for its own row and for those that follow.
    drafted_ends = ((input_ids == end_id) & (expanded_local_pos > 0)).cumsum(0, dtype=torch.int32)
    first_rows = torch.arange(len(states), device=states.device) - expanded_local_pos
    is_reasoning = ~has_ended & (drafted_ends == drafted_ends[first_rows])
    logits[:, excluded_ids] = logits[:, excluded_ids].masked_fill(is_reasoning[:, None], float("-inf"))
    logits[:, end_id].masked_fill_(is_reasoning & (pos + 1 == prompt_len[states]), float("-inf"))
