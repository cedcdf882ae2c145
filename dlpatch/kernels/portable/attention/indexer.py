"""The indexers of sparse attention. A kernel gives the scores, and torch's `topk` chooses among them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from dlpatch.kernels import contracts
from dlpatch.kernels.batch import Batch
from dlpatch.kernels.portable.attention.launch import longest_context
from dlpatch.kernels.portable.base import Portable, cdiv, dense, padded
from dlpatch.kernels.portable.cache import channel_offsets, run_of

__all__ = ["KERNELS"]

_SCORES_PER_CHUNK = 1 << 26
_KEYS_PER_PROGRAM = 1024
_MOST_QUERY_BYTES = 32768


@triton.jit(do_not_specialize=["table", "owners", "positions", "first_token", "width", "table_stride"])
def _score(
    query: tl.tensor, weights: tl.tensor, keys: tl.tensor, out: tl.tensor, table: tl.tensor,
    owners: tl.tensor, positions: tl.tensor, first_token: tl.tensor, width: tl.tensor,
    table_stride: tl.tensor, query_token: tl.tensor, query_head: tl.tensor, weights_token: tl.tensor,
    key_block: tl.tensor, HEADS: tl.constexpr, DIM: tl.constexpr, POOL: tl.constexpr, BLOCK: tl.constexpr,
    RUN: tl.constexpr, SPAN: tl.constexpr, ROWS: tl.constexpr, N: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """Scores SPAN pools for one token, each by its last key. Those that it cannot see are left alone."""
    row, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * SPAN
    token = first_token + row
    stop = tl.minimum(tl.minimum((tl.load(positions + token).to(tl.int32) + 1) // POOL, width), first + SPAN)
    if first >= stop:
        return
    sequence = token
    if owners is not None:
        sequence = tl.load(owners + token)
    head, channel = tl.arange(0, ROWS), tl.arange(0, WIDTH)[None, :]
    inside = (head[:, None] < HEADS) & (channel < DIM)
    q = tl.load(query + token * query_token + head[:, None] * query_head + channel, inside, 0.0)
    weight = tl.load(weights + token * weights_token + head, head < HEADS, 0.0).to(tl.float32)
    offsets = channel_offsets(0, channel, DIM, BLOCK, RUN)
    for begin in range(first, stop, N):
        pool = begin + tl.arange(0, N)
        place, is_key = pool * POOL + (POOL - 1), pool < stop
        block = tl.load(table + sequence * table_stride + place // BLOCK, is_key, 0).to(tl.int64)
        places = keys + (block * key_block + place % BLOCK * RUN)[:, None] + offsets
        k = tl.load(places, is_key[:, None] & (channel < DIM), 0.0).to(q.dtype)
        products = tl.maximum(tl.dot(k, tl.trans(q), input_precision="ieee"), 0.0)
        tl.store(out + row * width + pool, tl.sum(products * weight[None, :], 1), is_key)


class _Indexer(Portable):
    @classmethod
    def too_large(cls, spec: Any) -> str | None:
        if padded(spec.heads, 16) * padded(spec.head_dim, 16) * spec.dtype.itemsize > _MOST_QUERY_BYTES:
            return f"the Triton kernel takes queries of at most {_MOST_QUERY_BYTES} bytes a token"
        return None

    def _all_scores(
        self, query: Tensor, weights: Tensor, keys: Tensor, batch: Batch, pool: int = 1
    ) -> Iterator[tuple[Tensor, slice]]:
        """Yields [tokens, pools] for some tokens at a time, with -inf for the pools that they cannot see."""
        if not batch:
            return
        query, weights, table = dense(query), dense(weights), dense(batch.block_table)
        (heads, dim), block_size = query.shape[1:], keys.shape[1]
        width = max(1, longest_context(batch, block_size) // pool)
        rows, depth = padded(heads, 16), padded(dim, 16)
        room = self.limits.shared_memory // query.element_size() // depth - rows
        columns = next((size for size in (128, 64, 32) if 3 * size <= room), 16)
        step = max(1, _SCORES_PER_CHUNK // width)
        for first in range(0, len(query), step):
            tokens = slice(first, min(first + step, len(query)))
            scores = query.new_full((tokens.stop - first, width), -torch.inf, dtype=torch.float32)
            _score[len(scores), cdiv(width, _KEYS_PER_PROGRAM)](
                query, weights, keys, scores, table, None if batch.is_decode else batch.device_rows,
                batch.device_positions, first, width,
                table.stride(0), *query.stride()[:2], weights.stride(0), keys.stride(0),
                heads, dim, pool, block_size, run_of(keys, self.limits.cache_layout),
                _KEYS_PER_PROGRAM, rows, columns, depth, num_stages=3,
            )  # fmt: skip
            yield scores, tokens


class IndexTopK(_Indexer, contracts.IndexTopK):
    def __call__(self, query: Tensor, weights: Tensor, key_cache: Tensor, batch: Batch) -> Tensor:
        out = query.new_full((len(query), self.spec.top_k), -1, dtype=torch.int32)
        for scores, tokens in self._all_scores(query, weights, key_cache, batch):
            best, positions = scores.topk(min(self.spec.top_k, scores.shape[1]))
            # Not by its score: one that is NaN or -inf must not let a position beyond the token's own in.
            is_unseen = positions > batch.device_positions[tokens, None]
            out[tokens, : best.shape[1]] = positions.masked_fill(is_unseen, -1)
        return out


class PooledTopK(_Indexer, contracts.PooledTopK):
    def __call__(self, query: Tensor, weights: Tensor, key_cache: Tensor, batch: Batch) -> Tensor:
        out = query.new_empty(len(query), self.spec.top_k + self.spec.pool - 1, dtype=torch.int32)
        for scores, tokens in self._all_scores(query, weights, key_cache, batch, self.spec.pool):
            out[tokens] = self.positions_of(scores, batch.device_positions[tokens, None] + 1)
        return out


KERNELS = (IndexTopK, PooledTopK)
