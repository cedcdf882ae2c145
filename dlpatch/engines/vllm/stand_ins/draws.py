"""Stand-ins that draw tokens, and that verify drafts.

A token depends only on its logits, its request's seed and its position. So a draft is accepted exactly if it
equals the token drawn in its place, and an answer is the same with and without speculation. A drafter that
samples uses the same random numbers, which makes it agree as often as its logits allow.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from dlpatch.engines.shared import active, sampling
from dlpatch.engines.vllm.stand_ins.step import known, spread

__all__ = [
    "apply_min_p",
    "apply_temperature",
    "apply_top_k_top_p",
    "flatten_sampled",
    "gather_draft_sampled",
    "greedy_argmax",
    "gumbel_sample",
    "rejection_sample",
]


def apply_temperature(logits: Tensor, expanded_idx_mapping: Tensor, temperature: Tensor) -> None:
    logits.div_(_divisors(temperature[expanded_idx_mapping]))


def apply_min_p(logits: Tensor, expanded_idx_mapping: Tensor, min_p: Tensor) -> None:
    sampling.keep_min_p(logits, min_p[expanded_idx_mapping])


def apply_top_k_top_p(
    logits: Tensor, k: Tensor | None, p: Tensor | None, *hints: bool, **named_hints: bool
) -> Tensor:
    return sampling.truncate(active.context(), logits.float(), k, p, known.max_top_k).to(logits.dtype)


def greedy_argmax(logits: Tensor) -> Tensor:
    return sampling.argmax(logits.float().masked_fill(logits.isnan(), float("-inf")))


def gumbel_sample(
    logits: Tensor,
    expanded_idx_mapping: Tensor,
    temperature: Tensor,
    seed: Tensor,
    pos: Tensor,
    apply_temperature: bool,
    is_drafting: bool,
    *unused_cache_of_draft_logits: Any,
    bias: Tensor | None = None,
    **unused: Any,
) -> Tensor:
    logits = (logits if bias is None else logits + bias).float()
    best = sampling.argmax(logits)
    if known.is_greedy:
        return best
    temperatures = temperature[expanded_idx_mapping]
    scaled = logits / _divisors(temperatures) if apply_temperature else logits
    drawn = sampling.draw(active.context(), scaled, seed[expanded_idx_mapping], pos + 1)
    return torch.where(temperatures == 0, best, drawn)


def gather_draft_sampled(
    input_ids: Tensor,
    positions: Tensor,
    logits_indices: Tensor,
    expanded_idx_mapping: Tensor,
    expanded_local_pos: Tensor,
    prefill_len: Tensor,
) -> tuple[Tensor, Tensor]:
    pos = positions[logits_indices]
    # Drafts that follow a prefill only fill the batch.
    is_filler = (expanded_local_pos > 0) & (pos - expanded_local_pos < prefill_len[expanded_idx_mapping])
    return input_ids[logits_indices].masked_fill_(is_filler, -1), pos


def rejection_sample(
    target_logits: Tensor,
    draft_logits_cache: Any,
    draft_sampled: Tensor,
    cu_num_logits: Tensor,
    pos: Tensor,
    idx_mapping: Tensor,
    expanded_idx_mapping: Tensor,
    expanded_local_pos: Tensor,
    temperature: Tensor,
    seed: Tensor,
    num_speculative_steps: int,
    *of_refused_methods: Any,
    **unused: Any,
) -> tuple[Tensor, Tensor]:
    drawn = gumbel_sample(target_logits, expanded_idx_mapping, temperature, seed, pos, False, False)
    rows = cu_num_logits[:-1, None] + torch.arange(num_speculative_steps + 1, device=pos.device)
    exists, rows = rows < cu_num_logits[1:, None], rows.clamp(max=len(drawn) - 1)
    sampled = drawn[rows]
    is_rejected = (sampled[:, :-1] != draft_sampled[rows[:, 1:]]) | ~exists[:, 1:]
    return sampled, (is_rejected.cumsum(1, dtype=torch.int32) == 0).sum(1).int() + 1


def flatten_sampled(
    flat: Tensor,
    sampled: Tensor,
    sampled_stride: int,
    num_sampled: Tensor,
    cu_num_logits: Tensor,
    **launch_options: int,
) -> None:
    requests, depths = spread(cu_num_logits, len(sampled), len(flat))
    flat.copy_(torch.where(depths < num_sampled[requests], sampled[requests, depths], flat))


def _divisors(temperatures: Tensor) -> Tensor:
    return temperatures.masked_fill(temperatures == 0, 1)[:, None]
