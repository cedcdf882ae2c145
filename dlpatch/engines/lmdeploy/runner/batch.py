"""Describes one step of lmdeploy as the kernels' `Batch`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from dlpatch.engines.lmdeploy.runner.lengths import CountedLengths
from dlpatch.engines.lmdeploy.runner.media import media_ranges
from dlpatch.kernels.batch import Batch
from dlpatch.kernels.transfer import upload

if TYPE_CHECKING:
    from lmdeploy.pytorch.model_inputs import StepContext

__all__ = ["StepMetadata"]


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

    @classmethod
    def from_step(cls, step: StepContext, counted: CountedLengths | None = None) -> StepMetadata:
        """Makes the metadata from lmdeploy's `StepContext`. Without `counted`, it waits for the device."""
        tokens = step.input_ids.numel()
        known = counted and counted.take(len(step.kv_seqlens), tokens)
        # Under a sliding window the lengths, like the block table, leave out the blocks that were dropped.
        query_lens, kv_lens = known or (step.q_seqlens.tolist(), step.kv_seqlens.tolist())
        block_table = step.block_offsets.to(torch.int32)
        block_size = step.kv_caches[0][0].shape[1]
        if tokens == len(kv_lens):
            positions = step.kv_seqlens - 1
            blocks = block_table.gather(1, (positions // block_size)[:, None])[:, 0]
        else:
            rows, positions = (
                upload(x, block_table.device) for x in _rows_and_positions(query_lens, kv_lens)
            )
            blocks = block_table[rows, positions // block_size]
        slots = (blocks * block_size + positions % block_size).to(torch.int32)
        batch = Batch(query_lens=query_lens, kv_lens=kv_lens, block_table=block_table, slots=slots)
        if step.state_offsets is not None:
            # The warm-up has -1, and the engine gives no sequence slot 0.
            batch.state_reads = batch.state_writes = step.state_offsets.clamp(min=0).to(torch.int32)
        if counted and known:
            counted.miscounted = batch.device_kv_lens != step.kv_seqlens
        lengths = step.q_start_loc, step.q_seqlens, step.kv_seqlens
        return cls(batch, step.is_decoding, *lengths, images=media_ranges(step))


def _rows_and_positions(query_lens: list[int], kv_lens: list[int]) -> tuple[Tensor, Tensor]:
    """Returns, for each new token, the index of its sequence and its position in that sequence."""
    new, total = torch.tensor([query_lens, kv_lens], device="cpu")
    rows = torch.repeat_interleave(new)
    return rows, torch.arange(len(rows), device="cpu") + (total - new.cumsum(0))[rows]
