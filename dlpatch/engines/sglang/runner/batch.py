"""Turns SGLang's description of a step into the kernels' `Batch`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from dlpatch.kernels.batch import Batch
from dlpatch.kernels.transfer import upload

if TYPE_CHECKING:
    from sglang.srt.model_executor.forward_batch_info import ForwardBatch

__all__ = ["add_window_group", "build_batch", "residuals_among", "split_at_snapshots"]


def residuals_among(arguments: list[object]) -> list[Tensor]:
    """Returns the residual that the batch among a layer's arguments carries, for `dlpatch verify`."""
    from sglang.srt.model_executor.forward_batch_info import ForwardBatch

    streams = [batch.residual_stream for batch in arguments if isinstance(batch, ForwardBatch)]
    return [stream.residual for stream in streams if stream]


def build_batch(forward_batch: ForwardBatch, req_to_token: Tensor, page_size: int) -> Batch:
    """Returns the batch of a `ForwardBatch`. `req_to_token` has the cache slot of each request's tokens."""
    kv_lens = forward_batch.seq_lens_cpu.tolist()
    is_decode = forward_batch.forward_mode.is_decode_or_idle()
    # A page's slots are consecutive, so its first slot gives its number.
    first_slots = req_to_token[:, : max(kv_lens) : page_size]
    return Batch(
        query_lens=[1] * len(kv_lens) if is_decode else forward_batch.extend_seq_lens_cpu,
        kv_lens=kv_lens,
        block_table=(first_slots[forward_batch.req_pool_indices] // page_size).int(),
        slots=forward_batch.out_cache_loc.int(),
    )


def add_window_group(batch: Batch, window_slots: Tensor, page_size: int) -> None:
    """Gives the batch a second cache group. `window_slots` has that group's slot for each of the first's."""
    pages = window_slots[batch.block_table * page_size] // page_size
    batch.add_group(block_table=pages.int(), slots=window_slots[batch.slots].int())


def split_at_snapshots(batch: Batch, counts: Mapping[int, int], snapshot_slots: Tensor) -> Batch:
    """Returns the batch with some rows cut in two, each after its count of tokens.

    The first part leaves its state in the row's snapshot slot, and the second goes on from there.
    """
    assert batch.state_reads is not None
    # Each part has its row, its two lengths, and the places of its two slots among own and snapshot slots.
    parts = []
    for row, (new, total) in enumerate(zip(batch.query_lens, batch.kv_lens, strict=True)):
        if count := counts.get(row):
            snapshot = len(batch) + row
            parts += [
                (row, count, total - new + count, row, snapshot),
                (row, new - count, total, snapshot, row),
            ]
        else:
            parts.append((row, new, total, row, row))
    rows, query_lens, kv_lens, reads, writes = map(list, zip(*parts, strict=True))
    places = upload([rows, reads, writes], batch.slots.device, torch.int64)
    slots = torch.cat((batch.state_reads, snapshot_slots.int()))
    return batch.replace(
        query_lens=query_lens,
        kv_lens=kv_lens,
        block_table=batch.block_table[places[0]],
        state_reads=slots[places[1]],
        state_writes=slots[places[2]],
    )
