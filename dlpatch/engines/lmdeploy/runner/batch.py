"""One step of lmdeploy as the kernels' `Batch`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dlpatch.kernels.batch import Batch

__all__ = ["StepMetadata"]


@dataclass
class StepMetadata:
    """What models pass to attention as `attn_metadata`. They themselves read all but `batch`."""

    batch: Batch
    is_decoding: bool
    q_start_loc: Tensor | None = None
    q_seqlens: Tensor | None = None
    kv_seqlens: Tensor | None = None
    quant_policy: int = 0

    @classmethod
    def of(cls, context: Any) -> StepMetadata:
        # Lengths are kept on the device, so this is the step's one wait for it, before the forward pass.
        # Under a sliding window they, like the block table, leave out the blocks that were dropped.
        kv_lens = context.kv_seqlens.tolist()
        tokens = context.input_ids.numel()
        table = context.block_offsets.to(torch.int32)
        block_size = context.kv_caches[0][0].shape[1]
        if tokens == len(kv_lens):
            query_lens = [1] * tokens
            positions = context.kv_seqlens - 1
            blocks = table.gather(1, (positions // block_size)[:, None])[:, 0]
        else:
            query_lens = context.q_seqlens.tolist()
            rows, positions = (x.to(table.device) for x in _rows_and_positions(query_lens, kv_lens))
            blocks = table[rows, positions // block_size]
        slots = (blocks * block_size + positions % block_size).to(torch.int32)
        batch = Batch(query_lens, kv_lens, table, slots)
        return cls(batch, context.is_decoding, context.q_start_loc, context.q_seqlens, context.kv_seqlens)


def _rows_and_positions(query_lens: list[int], kv_lens: list[int]) -> tuple[Tensor, Tensor]:
    """For each new token, its sequence and its place there."""
    new, total = torch.tensor([query_lens, kv_lens], device="cpu")
    rows = torch.repeat_interleave(new)
    return rows, torch.arange(len(rows), device="cpu") + (total - new.cumsum(0))[rows]
