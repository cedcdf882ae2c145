"""Plain torch for the kernels that look up the slots of drafts, and that hand one step's results on.

Each function has the parameters of the one that it stands in for.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

__all__ = ["bonus_tokens", "draft_slots", "last_slots", "next_slots", "note_slots", "positions", "relayed"]


def next_slots(
    *, req_pool_indices: Tensor, req_to_token: Tensor, start_offset: Tensor, draft_token_num: int, **_: Any
) -> Tensor:
    """Returns the slots of `draft_token_num` tokens of each request, from its offset on."""
    places = start_offset[:, None] + torch.arange(draft_token_num, device=start_offset.device)
    return req_to_token[req_pool_indices[:, None], places].flatten().long()


def draft_slots(
    req_pool_indices: Tensor,
    req_to_token: Tensor,
    seq_lens: Tensor,
    out_cache_loc: Tensor,
    topk: int,
    num_cols: int,
    positions: Tensor | None = None,
    mrope: Tensor | None = None,
) -> None:
    """Fills in the slots by request, branch and step. In the cache, the branches of a step lie together.

    So every key that a branch must not see has been written, as `Batch.tree_mask` demands.
    """
    slots = next_slots(
        req_pool_indices=req_pool_indices,
        req_to_token=req_to_token,
        start_offset=seq_lens,
        draft_token_num=topk * num_cols,
    )
    out_cache_loc.view(-1, topk, num_cols).copy_(slots.view(-1, num_cols, topk).transpose(1, 2))
    for buffer in (positions, mrope):
        if buffer is not None:
            buffer.copy_(seq_lens)


def last_slots(req_to_token: Tensor, req_pool_indices_tensor: Tensor, prefix_lens_tensor: Tensor) -> Tensor:
    """Returns the slot of each request's last token. A request that decodes has one."""
    return req_to_token[req_pool_indices_tensor, prefix_lens_tensor.long() - 1].long()


def note_slots(
    req_pool_indices: Tensor,
    req_to_token: Tensor,
    start_offset: Tensor,
    end_offset: Tensor,
    out_cache_loc: Tensor,
    batch_size: int,
) -> None:
    """Enters new slots, which lie end to end, in each request's row between its two offsets."""
    rows, places, _ = _spread(start_offset, end_offset - start_offset, len(out_cache_loc))
    req_to_token[req_pool_indices[rows], places] = out_cache_loc.to(req_to_token.dtype)


def positions(prefix_lens: Tensor, new_lens: Tensor, total: int) -> tuple[Tensor, Tensor]:
    """Returns the position of each new token, and the row of each request's first."""
    _, places, starts = _spread(prefix_lens, new_lens, total)
    return places, starts.to(new_lens.dtype)


def _spread(offsets: Tensor, counts: Tensor, total: int) -> tuple[Tensor, Tensor, Tensor]:
    """Lays runs of tokens end to end. Returns each token's run and place, and where each run starts."""
    stops = counts.cumsum(0, dtype=torch.int32)
    tokens, starts = torch.arange(total, dtype=torch.int32, device=stops.device), stops - counts
    rows = (tokens[:, None] >= stops).sum(-1)
    return rows, ((offsets - starts)[rows] + tokens).long(), starts


def bonus_tokens(
    accept_tokens: Tensor, accept_lens: Tensor, bonus_tokens: Tensor, accept_stride: int, batch_size: int
) -> None:
    """Fills in the last token that each request has gained."""
    last = accept_lens.long()[:, None] - 1
    bonus_tokens.copy_(accept_tokens.view(batch_size, accept_stride).gather(1, last)[:, 0])


def relayed(
    indices: Tensor,
    topk_p_buf: Tensor,
    topk_index_buf: Tensor,
    output_tokens_buf: Tensor,
    hidden_states_buf: Tensor | None,
) -> tuple[Tensor | None, ...]:
    """Returns what the step before has left for these requests."""
    buffers = topk_p_buf, topk_index_buf, output_tokens_buf, hidden_states_buf
    return tuple(None if buffer is None else buffer[indices] for buffer in buffers)
