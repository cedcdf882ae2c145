"""Stand-ins for MTP with several modules, each of which drafts one token further ahead.

After a rejection, the later modules hold keys of tokens that never came. So a request's rows begin with
the last tokens of its previous step once more. They are kept in a window for each request, at its right end.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from dlpatch.engines.vllm.stand_ins.drafters import describe_requests, following_tokens
from dlpatch.engines.vllm.stand_ins.step import num_tokens, spread
from dlpatch.engines.vllm.stand_ins.tables import PADDING

if TYPE_CHECKING:
    from vllm.v1.worker.gpu.input_batch import InputBatch, InputBuffers

__all__ = [
    "cache_inputs",
    "pad_trailing_draft_slots",
    "prepare_input_buffers",
    "prepare_input_hidden_states_and_embeddings",
    "update_draft_inputs",
]


class _Rows:
    """Says where each row of the drafter comes from: the target's step, or its request's window."""

    def __init__(self, step: InputBatch, num_rejected: Tensor, num_cached: Tensor, window: int) -> None:
        #: How many rows each request repeats.
        self.repeated = torch.minimum((num_rejected - 1).clamp(min=0), num_cached[step.idx_mapping])
        requests, offsets = spread(step.query_start_loc, step.num_reqs, step.num_tokens)
        #: Each row's distance from its request's first row in the target's step, and that first row.
        self.offsets, self.firsts = offsets - self.repeated[requests], step.query_start_loc[requests].long()
        self.of_target = self.firsts + self.offsets.clamp(min=0)
        self._in_window = step.idx_mapping[requests], self.offsets.clamp(max=-1) + window

    def chosen(self, windows: Tensor, fresh: Tensor) -> Tensor:
        is_repeated = (self.offsets < 0).view(-1, *[1] * (fresh.dim() - 1))
        return torch.where(is_repeated, windows[self._in_window].to(fresh.dtype), fresh)


def prepare_input_buffers(
    num_reqs: int,
    input_batch: InputBatch,
    cached_draft_input_ids: Tensor,
    num_cached_tokens: Tensor,
    num_sampled: Tensor,
    num_rejected: Tensor,
    last_sampled: Tensor,
    next_prefill_tokens: Tensor,
    draft_input_id_overrides: Tensor,
    input_buffers: InputBuffers,
    last_token_indices: Tensor,
    max_num_reqs: int,
    num_speculative_steps: int,
) -> None:
    states, total, starts = input_batch.idx_mapping, input_batch.num_tokens, input_batch.query_start_loc
    rows = _Rows(input_batch, num_rejected, num_cached_tokens, num_speculative_steps - 1)
    last_rows = (starts[1 : num_reqs + 1] - num_rejected + rows.repeated - 1).long()
    following = input_batch.input_ids[(rows.of_target + 1).clamp_(max=total - 1)]
    input_buffers.input_ids[:total] = rows.chosen(cached_draft_input_ids, following)
    input_buffers.input_ids[last_rows] = following_tokens(
        states, num_sampled, last_sampled, next_prefill_tokens
    )
    input_buffers.positions[:total] = input_batch.positions[rows.of_target] + rows.offsets.clamp(max=0)
    describe_requests(input_buffers, starts, input_batch.seq_lens[:num_reqs] - rows.repeated)
    last_token_indices.zero_()[:num_reqs] = last_rows
    # Within a prompt, the later modules read its next tokens instead of drafts.
    ahead = next_prefill_tokens[1:num_speculative_steps, states].T
    draft_input_id_overrides[:num_reqs] = ahead.masked_fill(num_sampled[:, None] > 0, -1)


def prepare_input_hidden_states_and_embeddings(
    num_reqs: int,
    max_query_len: int,
    hidden_states: Tensor,
    target_hidden_states: Tensor,
    cached_target_hidden_states: Tensor,
    num_cached_tokens: Tensor,
    input_embeds: Tensor | None,
    cached_draft_input_embeds: Tensor | None,
    input_batch: InputBatch,
    input_buffers: InputBuffers,
    num_rejected: Tensor,
    num_speculative_steps: int,
) -> None:
    rows, total = (
        _Rows(input_batch, num_rejected, num_cached_tokens, num_speculative_steps - 1),
        input_batch.num_tokens,
    )
    hidden_states[:total] = rows.chosen(cached_target_hidden_states, target_hidden_states[rows.of_target])
    if input_embeds is not None and cached_draft_input_embeds is not None:
        input_embeds[:total] = rows.chosen(cached_draft_input_embeds, input_embeds[:total])


def pad_trailing_draft_slots(
    slot_mappings: Tensor, query_start_loc: Tensor, last_token_indices: Tensor, num_reqs: int
) -> None:
    total = slot_mappings.shape[1]
    last_rows = last_token_indices[spread(query_start_loc, num_reqs, total)[0]]
    slot_mappings.masked_fill_(torch.arange(total, device=last_rows.device) > last_rows, PADDING)


def cache_inputs(
    input_buffers: InputBuffers,
    draft_input_embeds: Tensor | None,
    draft_input_hidden_states: Tensor,
    cached_draft_input_ids: Tensor,
    cached_draft_input_embeds: Tensor | None,
    cached_target_hidden_states: Tensor,
    num_cached_tokens: Tensor,
    last_token_indices: Tensor,
    idx_mapping: Tensor,
    num_reqs: int,
    num_speculative_steps: int,
    use_input_embeds: bool,
) -> None:
    # A step without requests has only states of -1, and must leave the last request's window alone.
    states = idx_mapping[:num_reqs]
    rows = last_token_indices[:num_reqs, None] + torch.arange(
        2 - num_speculative_steps, 1, device=states.device
    )
    is_kept = (rows >= input_buffers.query_start_loc[:num_reqs, None]) & (states[:, None] >= 0)
    num_cached_tokens[states] = torch.where(states >= 0, is_kept.sum(1).int(), num_cached_tokens[states])
    for windows, inputs in (
        (cached_draft_input_ids, input_buffers.input_ids),
        (cached_target_hidden_states, draft_input_hidden_states),
        (cached_draft_input_embeds, draft_input_embeds),
    ):
        if windows is not None and inputs is not None:
            mask = is_kept if inputs.dim() == 1 else is_kept[..., None]
            windows[states] = torch.where(mask, inputs[rows.clamp(min=0)].to(windows.dtype), windows[states])


def update_draft_inputs(
    draft_tokens: Tensor,
    draft_embeds: Tensor | None,
    input_buffers: InputBuffers,
    input_embeds: Tensor | None,
    last_token_indices: Tensor,
    idx_mapping: Tensor,
    num_reqs: int,
) -> None:
    """Moves all rows up by one. What then follows a request's last row is never read."""
    total = num_tokens(input_buffers.query_start_loc, num_reqs)
    for inputs, new in ((input_buffers.input_ids, draft_tokens), (input_embeds, draft_embeds)):
        if inputs is not None and new is not None:
            inputs[: total - 1] = inputs[1:total].clone()
            inputs[last_token_indices[:num_reqs]] = new.to(inputs.dtype)
