"""Stand-ins for the inputs of drafters that predict one token after another.

MTP and EAGLE read the target's hidden states, beside the token that follows each. A draft model reads tokens.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from dlpatch.engines.vllm.stand_ins.step import spread

if TYPE_CHECKING:
    from vllm.v1.worker.gpu.input_batch import InputBatch, InputBuffers

__all__ = [
    "describe_requests",
    "following_tokens",
    "prepare_decode_inputs",
    "prepare_draft_model_inputs",
    "prepare_prefill_inputs",
    "update_draft_inputs",
]


def following_tokens(
    states: Tensor, num_sampled: Tensor, last_sampled: Tensor, next_prefill_tokens: Tensor
) -> Tensor:
    """Returns the token after each request's part of the step: the sampled one, or the next of its prompt."""
    return torch.where(num_sampled > 0, last_sampled.view(-1)[states].int(), next_prefill_tokens[0][states])


def describe_requests(buffers: InputBuffers, query_starts: Tensor, lengths: Tensor) -> None:
    """Writes the starts and lengths of a drafter's requests. The rest of the buffers gets empty requests."""
    count = len(lengths)
    buffers.query_start_loc[:count], buffers.query_start_loc[count:] = (
        query_starts[:count],
        query_starts[count],
    )
    buffers.seq_lens[:count] = lengths
    buffers.seq_lens[count:].zero_()


def prepare_prefill_inputs(
    last_token_indices: Tensor,
    current_draft_step: Tensor,
    input_buffers: InputBuffers,
    input_batch: InputBatch,
    num_sampled: Tensor,
    num_rejected: Tensor,
    last_sampled: Tensor,
    next_prefill_tokens: Tensor,
    max_num_reqs: int,
) -> Tensor:
    count, total, starts = input_batch.num_reqs, input_batch.num_tokens, input_batch.query_start_loc
    last_rows = (starts[1 : count + 1] - num_rejected - 1).long()
    # The rows of rejected drafts are filled too. Nothing reads what comes of them.
    input_buffers.input_ids[: total - 1] = input_batch.input_ids[1:total]
    input_buffers.input_ids[last_rows] = following_tokens(
        input_batch.idx_mapping, num_sampled, last_sampled, next_prefill_tokens
    )
    input_buffers.positions[:total] = input_batch.positions[:total]
    describe_requests(input_buffers, starts, input_batch.seq_lens[:count])
    last_token_indices.zero_()[:count] = last_rows
    current_draft_step.zero_()
    return last_token_indices


def prepare_decode_inputs(
    draft_tokens: Tensor,
    draft_tokens_stride: int,
    target_seq_lens: Tensor,
    num_rejected: Tensor,
    input_ids: Tensor,
    positions: Tensor,
    sample_src_positions: Tensor,
    query_start_loc: Tensor,
    seq_lens: Tensor,
    max_model_len: int,
    max_num_reqs: int,
    ADVANCE_DRAFT_POSITIONS: bool,
    **launch_options: int,
) -> None:
    count = len(draft_tokens)
    query_start_loc.copy_(torch.arange(max_num_reqs + 1, device=seq_lens.device).clamp_(max=count))
    input_ids[:count] = draft_tokens
    sample_src_positions[:count] += 1
    seq_lens.zero_()[:count] = target_seq_lens[:count] - num_rejected[:count]
    if ADVANCE_DRAFT_POSITIONS:
        positions[:count].add_(1).clamp_(max=max_model_len - 1)
        seq_lens[:count].add_(1).clamp_(max=max_model_len)


def update_draft_inputs(
    draft_tokens: Tensor,
    current_draft_step: Tensor,
    hidden_states: Tensor,
    output_draft_tokens: Tensor,
    next_input_hidden_states: Tensor,
    input_buffers: InputBuffers,
    sample_src_positions: Tensor,
    num_reqs: int,
    max_model_len: Tensor,
    num_speculative_steps: int,
    advance_draft_positions: bool = True,
) -> None:
    """Also prepares a step after the last one, since only the device knows which is the last."""
    rows = slice(num_reqs)
    output_draft_tokens[rows].scatter_(1, current_draft_step.expand(num_reqs, 1), draft_tokens[rows, None])
    input_buffers.input_ids[rows], next_input_hidden_states[rows] = draft_tokens[rows], hidden_states[rows]
    sample_src_positions[rows] += 1
    if advance_draft_positions:
        input_buffers.positions[rows] = torch.minimum(
            input_buffers.positions[rows] + 1, max_model_len.long() - 1
        )
        input_buffers.seq_lens[rows] = torch.minimum(input_buffers.seq_lens[rows] + 1, max_model_len)


def prepare_draft_model_inputs(
    input_buffers: InputBuffers,
    input_batch: InputBatch,
    last_sampled: Tensor,
    num_rejected: Tensor,
    expanded_input_ids: Tensor,
    expanded_positions: Tensor,
    last_token_indices: Tensor,
    max_num_reqs: int,
    max_model_len: int,
) -> int:
    """Gives each request one more row, for the token that the target has just sampled."""
    count, total = input_batch.num_reqs, input_batch.num_tokens + input_batch.num_reqs
    old_starts = input_batch.query_start_loc[: count + 1].long()
    starts = old_starts + torch.arange(count + 1, device=old_starts.device)
    requests, offsets = spread(starts, count, total)
    firsts, last_rows = old_starts[requests], starts[1:] - num_rejected[:count] - 1
    is_accepted = torch.arange(total, device=starts.device) < last_rows[requests]
    expanded_input_ids[:total] = input_batch.input_ids[(firsts + offsets) * is_accepted] * is_accepted
    expanded_input_ids[last_rows] = last_sampled.view(-1)[input_batch.idx_mapping].int()
    expanded_positions[:total] = (input_batch.positions[firsts] + offsets).clamp_(max=max_model_len - 1)
    describe_requests(input_buffers, starts, (input_batch.seq_lens[:count] + 1).clamp_(max=max_model_len))
    last_token_indices.zero_()[:count] = last_rows
    return int(total)
