"""Attention within fixed chunks, as plain attention in which each chunk is a sequence of its own."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from dlpatch.kernels.contracts import AttentionSpec, Batch, ChunkedAttention, ChunkedAttentionSpec
from dlpatch.kernels.limits import Limits
from dlpatch.kernels.transfer import upload
from dlpatch.vendors.ascend.graph import lengths_become
from dlpatch.vendors.ascend.kernels.attention import FusedPagedAttention
from dlpatch.vendors.ascend.kernels.attention_steps import beyond_limits

__all__ = ["FusedChunkedAttention"]


def _plain_spec(spec: ChunkedAttentionSpec) -> AttentionSpec:
    return AttentionSpec(
        dtype=spec.dtype, heads=spec.heads, kv_heads=spec.kv_heads, head_dim=spec.head_dim, scale=spec.scale
    )


def _in_last_chunk(totals: Sequence[int], size: int) -> list[int]:
    return [(total - 1) % size + 1 for total in totals]


def _by_chunk(batch: Batch, size: int, block_size: int) -> Batch:
    """Returns a sequence for each chunk that has new tokens."""
    table, device, width = batch.block_table, batch.slots.device, size // block_size
    if batch.is_decode:
        query_lens, totals, chunks = batch.query_lens, batch.kv_lens, (batch.device_kv_lens - 1) // size
    else:
        pieces = [
            (row, chunk, min(total, (chunk + 1) * size), max(total - new, chunk * size))
            for row, (new, total) in enumerate(zip(batch.query_lens, batch.kv_lens, strict=True))
            for chunk in range((total - new) // size, -(-total // size))
        ]
        rows, numbers, totals, starts = zip(*pieces, strict=True)
        query_lens, chunks = list(map(int.__sub__, totals, starts)), upload(numbers, device, torch.int32)
        table = table.index_select(0, upload(rows, device, torch.int32))
    columns = chunks[:, None] * width + torch.arange(min(width, table.shape[1]), device=device)
    table = table.gather(1, columns.clamp(max=table.shape[1] - 1))
    return Batch(query_lens, _in_last_chunk(totals, size), table, batch.slots, static=batch.static)


class FusedChunkedAttention(ChunkedAttention):
    def __init__(self, spec: ChunkedAttentionSpec, limits: Limits) -> None:
        super().__init__(spec, limits)
        self._plain = FusedPagedAttention(_plain_spec(spec), limits)

    @classmethod
    def unsupported(cls, spec: ChunkedAttentionSpec) -> str | None:
        return FusedPagedAttention.unsupported(_plain_spec(spec))

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, batch: Batch
    ) -> Tensor:
        if not batch:
            return torch.empty_like(query)
        size, block_size = self.spec.chunk_size, key_cache.shape[1]
        if size % block_size:
            reason: str | None = "a chunk that is not a whole number of blocks"
        else:
            if (name := ("by chunk", size)) not in batch.memo:
                batch.memo[name] = _by_chunk(batch, size, block_size)
            chunks: Batch = batch.memo[name]
            reason = beyond_limits(chunks, key_cache)
            if self.limits.cached_prefill_runs_alone and chunks.mixes_cached_prefill:
                reason = "a prefill that reads the cache and goes on into the next chunk"
        if reason:
            self.fall_back(reason)
            return super().__call__(query, key, value, key_cache, value_cache, batch)
        with lengths_become(partial(_in_last_chunk, size=size)):
            return self._plain.attend(query, key, value, key_cache, value_cache, chunks)
