"""Attention with ALiBi and over spans, on A2 and A3. Each call gets a mask of its own, in BSND."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from dlpatch.kernels.contracts import AlibiAttention, AttentionSpec, Batch, SpanAttention
from dlpatch.kernels.graph import refuse_capture
from dlpatch.kernels.transfer import upload
from dlpatch.vendors.ascend.kernels.attention import FusedPagedAttention, fused_attention
from dlpatch.vendors.ascend.kernels.attention_steps import (
    beyond_limits,
    equal_runs,
    joined,
    visible_blocks,
    window_of,
)
from dlpatch.vendors.ascend.kernels.support import attention_bounds

__all__ = ["FusedAlibiAttention", "FusedSpanAttention"]

#: The most values in one call's mask or bias.
_MOST_SCORES = 1 << 26


def _pieces(batch: Batch, row: int, values_per_query: int) -> Iterator[slice]:
    step, stop = max(2, _MOST_SCORES // values_per_query), batch.query_starts[row + 1]
    return (slice(first, min(first + step, stop)) for first in range(batch.query_starts[row], stop, step))


def _positions(columns: slice, block_size: int, device: torch.device) -> Tensor:
    return torch.arange(
        columns.start * block_size, columns.stop * block_size, dtype=torch.int32, device=device
    )


class FusedAlibiAttention(AlibiAttention):
    @classmethod
    def unsupported(cls, spec: AttentionSpec) -> str | None:
        return FusedPagedAttention.unsupported(spec)

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_cache: Tensor,
        value_cache: Tensor,
        slopes: Tensor,
        batch: Batch,
    ) -> Tensor:
        if not batch:
            return torch.empty_like(query)
        spec, block_size = self.spec, key_cache.shape[1]
        reason = beyond_limits(batch, key_cache)
        if window_of(spec, batch, block_size):
            reason = "ALiBi beyond a sliding window"
        if reason:
            self.fall_back(reason)
            return super().__call__(query, key, value, key_cache, value_cache, slopes, batch)
        caches, results = (key_cache.flatten(2), value_cache.flatten(2)), []
        attend = partial(fused_attention, layout="BSND", heads=(spec.heads, spec.kv_heads), scale=spec.scale)

        def bias(ahead: Tensor) -> Tensor:
            # The bias has 16 bits, so it is counted from the query, where the keys that matter are.
            return (ahead.clamp(max=0)[:, None] * slopes[:, None, None]).to(spec.dtype)

        for rows, tokens in equal_runs(batch.query_lens, attention_bounds().max_sequences):
            totals = batch.kv_lens[rows]
            if batch.query_lens[rows.start] == 1:
                columns = slice(
                    0, batch.block_table.shape[1] if batch.static else -(-max(totals) // block_size)
                )
                ahead = _positions(columns, block_size, query.device) - (batch.device_kv_lens[rows, None] - 1)
                table, shift = batch.block_table[rows, columns], bias(ahead[:, None])
                results.append(
                    attend(query[tokens, None], *caches, kv_lens=totals, table=table, bias=shift)[:, 0]
                )
                continue
            for row, total in enumerate(totals, rows.start):
                for piece in _pieces(batch, row, spec.heads * total):
                    count, stop = piece.stop - piece.start, total - batch.query_starts[row + 1] + piece.stop
                    columns = visible_blocks(count, stop, None, block_size)
                    positions = _positions(columns, block_size, query.device)
                    ahead = (positions - positions[stop - count : stop, None])[None]
                    table = batch.block_table[row : row + 1, columns]
                    result = attend(
                        query[None, piece],
                        *caches,
                        kv_lens=[stop],
                        table=table,
                        hidden=ahead > 0,
                        bias=bias(ahead),
                    )
                    results.append(result[0])
        return joined(results)


class FusedSpanAttention(SpanAttention):
    @classmethod
    def unsupported(cls, spec: AttentionSpec) -> str | None:
        return FusedPagedAttention.unsupported(spec)

    def __call__(
        self,
        query: Tensor,
        key_cache: Tensor,
        value_cache: Tensor,
        firsts: Sequence[int],
        stops: Sequence[int],
        batch: Batch,
    ) -> Tensor:
        refuse_capture("attention over spans takes them from the host")
        if not batch:
            return torch.empty_like(query)
        if reason := beyond_limits(batch, key_cache):
            self.fall_back(reason)
            return super().__call__(query, key_cache, value_cache, firsts, stops, batch)
        spec, block_size, results = self.spec, key_cache.shape[1], []
        lower, upper = (
            upload(bounds, query.device, torch.int32)[None, :, None] for bounds in (firsts, stops)
        )
        for row, total in enumerate(batch.kv_lens):
            for piece in _pieces(batch, row, total):
                stop = max(stops[piece])
                columns = slice(min(firsts[piece]) // block_size, -(-stop // block_size))
                positions = _positions(columns, block_size, query.device)
                result = fused_attention(
                    query[None, piece],
                    key_cache.flatten(2),
                    value_cache.flatten(2),
                    layout="BSND",
                    heads=(spec.heads, spec.kv_heads),
                    scale=spec.scale,
                    kv_lens=[stop - columns.start * block_size],
                    table=batch.block_table[row : row + 1, columns],
                    hidden=(positions < lower[:, piece]) | (positions >= upper[:, piece]),
                )
                results.append(result[0])
        return joined(results)
