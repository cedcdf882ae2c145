"""Stand-ins for drafting by n-grams: what followed the longest, and then latest, earlier match."""

from __future__ import annotations

import torch
from torch import Tensor

from dlpatch.engines.vllm.stand_ins.step import known

__all__ = ["finalize", "scan"]


def scan(
    token_ids: Tensor,
    token_ids_stride: int,
    idx_mapping: Tensor,
    total_len: Tensor,
    num_sampled: Tensor,
    scratch: Tensor,
    scratch_stride: int,
    context: int,
    shortest_match: int,
    longest_match: int,
    *tile_sizes: int,
    **launch_options: int,
) -> None:
    """Leaves each request's best match in the first column of `scratch`, in the kernel's encoding, or 0."""
    tokens, lengths = token_ids[idx_mapping, : known.longest], total_len[idx_mapping, None].long()
    # A match ends at such a place, and at least one token follows it.
    ends = torch.arange(tokens.shape[1], device=tokens.device)
    matches, scores = (ends < lengths - 1) & (num_sampled[:, None] > 0), torch.zeros_like(lengths)
    for size in range(1, min(longest_match, tokens.shape[1]) + 1):
        wanted = tokens.gather(1, (lengths - size).clamp_(0, tokens.shape[1] - 1))
        # Longer matches cannot end at the first places, so each size drops one.
        matches = matches[:, size > 1 :] & (tokens[:, : tokens.shape[1] - size + 1] == wanted)
        if size >= shortest_match:
            found = (ends[: matches.shape[1]] + size * (context + 1) + 1) * matches
            scores = torch.maximum(scores, found.amax(1, keepdim=True))
    scratch[: len(tokens), :1] = scores


def finalize(
    token_ids: Tensor,
    token_ids_stride: int,
    idx_mapping: Tensor,
    total_len: Tensor,
    num_sampled: Tensor,
    last_sampled: Tensor,
    scratch: Tensor,
    scratch_stride: int,
    drafts: Tensor,
    context: int,
    *tile_sizes: int,
    **launch_options: int,
) -> None:
    states, scores = idx_mapping[:, None], scratch[: len(idx_mapping), :1]
    size, start = (scores - 1) // (context + 1), (scores - 1) % (context + 1)
    places = start + size + torch.arange(drafts.shape[1], device=drafts.device)
    following = token_ids[states, places.clamp(0, context - 1)].long()
    is_found = (scores > 0) & (places < total_len[states])
    drafts[: len(states)] = torch.where(is_found, following, last_sampled[states])
