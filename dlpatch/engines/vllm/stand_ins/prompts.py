"""Stand-ins for prompts that are more than tokens: positions in images, and given embeddings."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from dlpatch.engines.vllm import compat
from dlpatch.engines.vllm.stand_ins.step import num_tokens, spread
from dlpatch.kernels.transfer import upload

if TYPE_CHECKING:
    from vllm.v1.core.sched.output import NewRequestData
    from vllm.v1.worker.gpu.input_batch import InputBatch
    from vllm.v1.worker.gpu.mm.rope import RopeState

__all__ = ["PromptEmbeddings", "prepare_positions", "prepare_positions_from_counts"]


def prepare_positions(
    self: RopeState,
    idx_mapping: Tensor,
    query_start_loc: Tensor,
    prefill_lens: Tensor,
    input_positions: Tensor,
) -> None:
    count = len(idx_mapping)
    requests, offsets = spread(query_start_loc, count, num_tokens(query_start_loc, count))
    _place(self, idx_mapping[requests], input_positions[: len(offsets)], offsets, prefill_lens)


def prepare_positions_from_counts(
    self: RopeState,
    idx_mapping: Tensor,
    query_start_loc: Tensor,
    prefill_lens: Tensor,
    num_computed_tokens: Tensor,
) -> None:
    """Does the same in vLLM 0.34."""
    count = len(idx_mapping)
    requests, offsets = spread(query_start_loc, count, num_tokens(query_start_loc, count))
    states = idx_mapping[requests]
    _place(self, states, num_computed_tokens[states] + offsets, offsets, prefill_lens)


def _place(rope: RopeState, states: Tensor, positions: Tensor, offsets: Tensor, prefill_lens: Tensor) -> None:
    axes = torch.arange(rope.num_dims, device=states.device)[:, None]
    in_prefill = rope.prefill_positions.gpu[states * rope.num_dims + axes, positions].long()
    is_prefilling = positions - offsets < prefill_lens[states]
    after_prefill = positions + rope.prefill_delta.gpu[states]
    rope.positions[:, : len(states)] = torch.where(is_prefilling, in_prefill, after_prefill)


class PromptEmbeddings:
    """Keeps the embeddings that requests bring on the host, and uploads each step's share of them."""

    def __init__(self, *sizes_and_device: Any, **options: Any) -> None:
        #: For each request: its embeddings, the position of the first, and which positions hold tokens.
        self._given: dict[str, tuple[Tensor, int, Tensor | None]] = {}

    def add_request(self, req_index: int, new_req_data: NewRequestData) -> None:
        self.remove_request(new_req_data.req_id)
        if (embeddings := new_req_data.prompt_embeds) is not None:
            is_token = new_req_data.prompt_is_token_ids
            first = compat.PROMPT_EMBEDS_OFFSET.read(new_req_data, 0)
            self._given[new_req_data.req_id] = (
                embeddings,
                first,
                None if is_token is None else torch.tensor(is_token),
            )

    def remove_request(self, req_id: str) -> None:
        self._given.pop(req_id, None)

    def apply_staged_writes(self) -> None:
        """Does nothing, because nothing is kept on the device."""

    def apply(self, input_batch: InputBatch, num_computed_tokens: Tensor, inputs_embeds: Tensor) -> None:
        for index, request_id in enumerate(input_batch.req_ids):
            if request_id not in self._given:
                continue
            embeddings, first, is_token = self._given[request_id]
            start = int(input_batch.num_computed_tokens_np[index]) - first
            share = slice(start, start + int(input_batch.num_scheduled_tokens[index]))
            if start < len(embeddings):
                given = upload(embeddings[share], inputs_embeds.device, inputs_embeds.dtype)
                rows = inputs_embeds[int(input_batch.query_start_loc_np[index]) :][: len(given)]
                if is_token is not None:
                    given = torch.where(upload(is_token[share], rows.device)[:, None], rows, given)
                rows.copy_(given)
