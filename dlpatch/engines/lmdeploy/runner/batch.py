"""Describes one step of lmdeploy as the kernels' `Batch`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn import functional

from dlpatch.engines.lmdeploy.runner.lengths import CountedLengths
from dlpatch.engines.lmdeploy.runner.media import media_ranges
from dlpatch.kernels.batch import Batch
from dlpatch.kernels.transfer import upload

if TYPE_CHECKING:
    from lmdeploy.pytorch.model_inputs import StepContext

__all__ = ["STATES_IN_A_SLOT", "StepMetadata"]

#: A key of a model's config. With drafts, a sequence's slot has a state for each token of a step.
STATES_IN_A_SLOT = "dlpatch_states_in_a_slot"


@dataclass
class StepMetadata:
    """Holds what models pass to attention as `attn_metadata`. The models read the fields after `batch`."""

    batch: Batch
    is_decoding: bool
    q_start_loc: Tensor | None = None
    q_seqlens: Tensor | None = None
    kv_seqlens: Tensor | None = None
    quant_policy: int = 0
    #: For each sequence, the start and the stop of each image in this step. Only dlpatch's layers read it.
    images: Sequence[Sequence[tuple[int, int]]] = ()
    #: How many rows each sequence has. In a decode step every token is a row, so that graphs apply.
    width: int = 1

    @cached_property
    def unmasked(self) -> Batch:
        """The batch of a decode step in which each token also sees the later ones of its sequence."""
        if self.width == 1:
            return self.batch
        # All keys are written before any is read.
        totals = self.batch.kv_lens[self.width - 1 :: self.width]
        return self.batch.derived(kv_lens=[total for total in totals for _ in range(self.width)])

    @classmethod
    def from_step(cls, step: StepContext, counted: CountedLengths | None = None) -> StepMetadata:
        """Makes the metadata from lmdeploy's `StepContext`. Without `counted`, it waits for the device."""
        tokens = step.input_ids.numel()
        known = counted and counted.take(len(step.kv_seqlens), tokens)
        # Under a sliding window the lengths, like the block table, leave out the blocks that were dropped.
        query_lens, kv_lens = known or (step.q_seqlens.tolist(), step.kv_seqlens.tolist())
        block_table = step.block_offsets.to(torch.int32)
        block_size = step.kv_caches[0][0].shape[1]
        if (lacking := -(-max(kv_lens) // block_size) - block_table.shape[1]) > 0:
            # DFlash may draft one token beyond the blocks that lmdeploy allocates. It gets the spare one.
            block_table = functional.pad(block_table, (0, lacking))
        width, totals = tokens // len(kv_lens) if step.is_decoding else 1, step.kv_seqlens
        if width > 1:
            query_lens, kv_lens = [1] * tokens, [n + back for n in kv_lens for back in range(1 - width, 1)]
            totals = (totals[:, None] + torch.arange(1 - width, 1, device=totals.device)).flatten()
            block_table = _for_each_row(block_table, width)
        if tokens == len(kv_lens):
            positions = totals - 1
            blocks = block_table.gather(1, (positions // block_size)[:, None])[:, 0]
        else:
            rows, positions = (
                upload(x, block_table.device) for x in _rows_and_positions(query_lens, kv_lens)
            )
            blocks = block_table[rows, positions // block_size]
        slots = (blocks * block_size + positions % block_size).to(torch.int32)
        batch = Batch(query_lens=query_lens, kv_lens=kv_lens, block_table=block_table, slots=slots)
        if step.state_offsets is not None:
            batch.state_reads, batch.state_writes = _state_slots(step, totals, width)
        if counted and known:
            counted.note_miscounted((batch.device_kv_lens != totals)[::width])
        lengths = step.q_start_loc, step.q_seqlens, step.kv_seqlens
        return cls(batch, step.is_decoding, *lengths, images=media_ranges(step), width=width)


def _for_each_row(values: Tensor, width: int) -> Tensor:
    return values[:, None].expand(-1, width, *values.shape[1:]).contiguous().flatten(0, 1)


def _state_slots(step: StepContext, totals: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """Returns the states that each row reads and writes. `totals` are the rows' lengths."""
    # The warm-up has -1, and the engine gives no sequence slot 0.
    slots, states = step.state_offsets.clamp(min=0).int(), vars(step.model_config).get(STATES_IN_A_SLOT, 1)
    if states == 1:
        return slots, slots
    # A state's place follows from its length, so a step finds that of the last accepted token without a copy.
    firsts, cached = _for_each_row(slots, width) * states, totals - (1 if width > 1 else step.q_seqlens)
    return firsts + cached.int() % states, firsts + totals.int() % states


def _rows_and_positions(query_lens: list[int], kv_lens: list[int]) -> tuple[Tensor, Tensor]:
    """Returns, for each new token, the index of its sequence and its position in that sequence."""
    new, total = torch.tensor([query_lens, kv_lens], device="cpu")
    rows = torch.repeat_interleave(new)
    return rows, torch.arange(len(rows), device="cpu") + (total - new.cumsum(0))[rows]
