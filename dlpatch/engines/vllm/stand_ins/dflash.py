"""The stand-in for the inputs of DFlash, which drafts a whole block of masked tokens in one pass."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from dlpatch.engines.vllm.stand_ins.drafters import describe_requests, following_tokens
from dlpatch.engines.vllm.stand_ins.step import spread
from dlpatch.engines.vllm.stand_ins.tables import PADDING

if TYPE_CHECKING:
    from vllm.v1.worker.gpu.input_batch import InputBatch, InputBuffers

__all__ = ["prepare_inputs", "prepare_inputs_without_stride"]

# The place of `block_size` among the arguments.
_BLOCK_SIZE = 17


def prepare_inputs_without_stride(*arguments: Any, **options: Any) -> None:
    """Does the same in vLLM 0.34, where blocks always lie end to end."""
    prepare_inputs(*arguments[: _BLOCK_SIZE + 1], *arguments[_BLOCK_SIZE:], **options)


def prepare_inputs(
    input_buffers: InputBuffers,
    query_slot_mapping: Tensor,
    context_positions: Tensor,
    context_slot_mapping: Tensor,
    sample_indices: Tensor,
    sample_pos: Tensor,
    sample_idx_mapping: Tensor,
    temperature: Tensor,
    seeds: Tensor,
    input_batch: InputBatch,
    num_sampled: Tensor,
    num_rejected: Tensor,
    last_sampled: Tensor,
    next_prefill_tokens: Tensor,
    input_temperature: Tensor,
    input_seeds: Tensor,
    block_table: Tensor,
    block_size: int,
    block_stride: int,
    cp_rank: int,
    cp_size: int,
    cp_interleave: int,
    parallel_drafting_token_id: int,
    num_query_per_req: int,
    num_speculative_steps: int,
    max_num_reqs: int,
    max_num_tokens: int,
    max_model_len: int,
    sample_from_anchor: bool = False,
    num_reqs_override: int | None = None,
) -> None:
    count, device = num_reqs_override or input_batch.num_reqs, block_table.device
    states, starts = input_batch.idx_mapping[:count], input_batch.query_start_loc
    accepted_ends = (starts[1 : count + 1] - num_rejected[:count]).long()

    def slots(requests: Tensor, positions: Tensor, is_wanted: Tensor) -> Tensor:
        blocks = block_table[requests, (positions // block_size).clamp_(max=block_table.shape[1] - 1)].long()
        return (blocks * block_stride + positions % block_size).masked_fill_(
            ~is_wanted | (blocks == 0), PADDING
        )

    # The context is the target's tokens that were accepted.
    total = int(input_batch.query_start_loc_np[count])
    requests, _ = spread(starts, count, total)
    is_accepted = torch.arange(total, device=device) < accepted_ends[requests]
    context_positions[:total] = input_batch.positions[:total] * is_accepted
    context_slot_mapping[:total] = slots(requests, context_positions[:total], is_accepted)

    # A query is the token that follows, and then masks.
    rows = torch.arange(count * num_query_per_req, device=device).view(count, -1)
    positions = input_batch.positions[accepted_ends - 1, None] + 1 + rows[0]
    tokens = torch.full_like(rows, parallel_drafting_token_id)
    tokens[:, 0] = following_tokens(states, num_sampled[:count], last_sampled, next_prefill_tokens)
    _fill(input_buffers.input_ids, tokens, 0)
    _fill(input_buffers.positions, positions.clamp(max=max_model_len - 1), 0)
    _fill(input_buffers.is_padding, rows < 0, True)
    _fill(query_slot_mapping, slots(rows // num_query_per_req, positions, positions < max_model_len), PADDING)
    query_starts = torch.arange(count + 1, device=device) * num_query_per_req
    describe_requests(input_buffers, query_starts, (positions[:, -1] + 1).clamp_(max=max_model_len))

    drafting = slice(0 if sample_from_anchor else 1, None)
    _fill(sample_indices, rows[:, drafting], 0)
    _fill(sample_pos, positions[:, drafting] + int(sample_from_anchor), 0)
    _fill(sample_idx_mapping, states[:, None].expand(count, num_speculative_steps), -1)
    temperature[states], seeds[states] = input_temperature[states], input_seeds[states]


def _fill(buffer: Tensor, values: Tensor, padding: int) -> None:
    buffer.fill_(padding)[: values.numel()] = values.flatten()
