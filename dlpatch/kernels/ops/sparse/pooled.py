"""The indexer of GLM-5.3 and Qwen4, which chooses pools of consecutive positions, and Qwen4's attention."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from dlpatch.kernels import state
from dlpatch.kernels.batch import Batch
from dlpatch.kernels.graph import refuse_capture
from dlpatch.kernels.inputs import Inputs
from dlpatch.kernels.op import Cases, Op
from dlpatch.kernels.ops.attention import HeadsSpec, attend, level
from dlpatch.kernels.ops.sparse.attention import example_indices, read_chosen
from dlpatch.kernels.ops.sparse.indexer import IndexSpec

__all__ = ["PooledIndexSpec", "PooledTopK", "SparseAttention", "SparseAttentionSpec"]

# The most products of a query's head and a key that the reference holds at once.
_SCORES_PER_CHUNK = 1 << 24


@dataclass(frozen=True, kw_only=True)
class PooledIndexSpec(IndexSpec):
    #: The positions in a pool. It divides `top_k`, which counts positions.
    pool: int


@dataclass(frozen=True, kw_only=True)
class SparseAttentionSpec(HeadsSpec):
    kv_heads: int
    head_dim: int
    top_k: int


class PooledTopK(Op[PooledIndexSpec]):
    """Returns int32 [tokens, top_k + pool - 1]: the positions that each token attends to, and then -1.

    First come those of its own pool, if that is not yet whole. Then come the best whole pools up to its own
    position, in any order. A pool's score is what `IndexTopK` gives its last position.
    """

    name = "pooled_top_k"
    caches = ("key_cache",)
    state_kind = state.PagedCache()

    def _scores(
        self, query: Tensor, weights: Tensor, key_cache: Tensor, batch: Batch
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Yields [tokens, pools] for consecutive tokens, and how many positions each token sees."""
        pool, device = self.spec.pool, query.device
        for row, (new, total) in enumerate(zip(batch.query_lens, batch.kv_lens, strict=True)):
            ends = torch.arange(1, max(total // pool, 1) + 1, device=device) * pool
            table, last = batch.block_table[row : row + 1], ends.clamp(max=total) - 1
            keys = state.read(key_cache, table, last[None], self.limits.cache_layout)[0, :, 0].float()
            step, first = max(1, _SCORES_PER_CHUNK // (len(ends) * self.spec.heads)), batch.query_starts[row]
            for begin in range(0, new, step):
                end = min(begin + step, new)
                tokens = slice(first + begin, first + end)
                seen = torch.arange(begin, end, device=device)[:, None] + (total - new + 1)
                scores = weights[tokens, None].float() @ (query[tokens].float() @ keys.T).relu()
                yield scores[:, 0].masked_fill(ends > seen, -torch.inf), seen

    def positions_of(self, scores: Tensor, seen: Tensor) -> Tensor:
        """Returns the result, given scores [tokens, pools] and the positions that each sees, [tokens, 1]."""
        pool, top_k = self.spec.pool, self.spec.top_k
        best = scores.topk(min(top_k // pool, scores.shape[1])).indices
        whole = seen // pool * pool
        # It is below zero in the columns of the token's own pool.
        place = torch.arange(top_k + pool - 1, device=scores.device) - (seen - whole)
        chosen = best.gather(1, (place // pool).clamp(0, best.shape[1] - 1)) * pool + place % pool
        positions = torch.where(place < 0, seen + place, chosen)
        return positions.masked_fill(place >= whole.clamp(max=top_k), -1).int()

    def __call__(self, query: Tensor, weights: Tensor, key_cache: Tensor, batch: Batch) -> Tensor:
        refuse_capture("the indexer runs the reference, whose shapes follow the lengths")
        results = [query.new_empty(0, self.spec.top_k + self.spec.pool - 1, dtype=torch.int32)]
        results += [self.positions_of(*each) for each in self._scores(query, weights, key_cache, batch)]
        return torch.cat(results)

    def comparable(self, result: Any, arguments: Mapping[str, Any]) -> list[Tensor]:
        # Pools are compared by their scores, because kernels may break a tie either way.
        given, pool = [arguments[name] for name in ("query", "weights", "key_cache", "batch")], self.spec.pool
        chosen, first = [torch.zeros(result[:0].shape, device=result.device)], 0
        for scores, seen in self._scores(*given):
            own, first = result[first : first + len(scores)].long(), first + len(scores)
            of_pool = scores.gather(1, (own // pool).clamp(0, scores.shape[1] - 1))
            of_pool = torch.where(own >= seen // pool * pool, (own - seen).float(), of_pool)
            chosen.append(of_pool.masked_fill(own < 0, -torch.inf))
        ordered = result.sort(-1).values
        repeats = (ordered[:, 1:] == ordered[:, :-1]) & (ordered[:, 1:] >= 0)
        return [torch.cat(chosen).sort(-1).values, (result < 0).float(), repeats.float()]

    @classmethod
    def cases(cls, make: Inputs) -> Cases:
        plain = PooledIndexSpec(dtype=make.dtype, heads=8, head_dim=128, top_k=32, pool=4)
        specs = [plain, replace(plain, heads=3, head_dim=48, top_k=6, pool=3), replace(plain, pool=16)]
        for variant, spec in enumerate(specs):
            yield from cls._calls(make, spec, make.batches(variant))

    @classmethod
    def trial(cls, make: Inputs, spec: PooledIndexSpec) -> Cases:
        return cls._calls(make, spec, make.trial_batches(spec.top_k))

    @staticmethod
    def _calls(make: Inputs, spec: PooledIndexSpec, steps: Iterator[tuple[Batch, int, str]]) -> Cases:
        for batch, block_size, label in steps:
            query = make.fused(len(batch.slots), (spec.heads, 1), spec.head_dim)[0]
            weights = make.normal(len(batch.slots), spec.heads, scale=0.1)
            cache = make.cache(batch, block_size, 1, spec.head_dim)
            yield spec, {"query": query, "weights": weights, "key_cache": cache, "batch": batch}, label


class SparseAttention(Op[SparseAttentionSpec]):
    """Attends over the positions in indices [tokens, top_k], which end in -1 where a token has fewer.

    This step's keys and values are already in the cache. Its cost does not depend on a sequence's length.
    """

    name = "sparse_attention"
    caches = ("key_cache", "value_cache")
    state_kind = state.PagedCache()

    def __call__(
        self, query: Tensor, key_cache: Tensor, value_cache: Tensor, indices: Tensor, batch: Batch
    ) -> Tensor:
        output, caches = query.new_empty(query.shape), (key_cache, value_cache)
        if not batch.static:
            indices = indices[:, : max(batch.kv_lens, default=1)]
        for tokens, (keys, values) in read_chosen(caches, indices, batch, self.limits.cache_layout):
            output[tokens] = attend(
                query[tokens, None], keys, values, indices[tokens, None] < 0, self.spec.scale
            )
        return output

    @classmethod
    def cases(cls, make: Inputs) -> Cases:
        plain = SparseAttentionSpec(dtype=make.dtype, heads=4, kv_heads=1, head_dim=256, scale=0.07, top_k=35)
        for variant, spec in enumerate([plain, replace(plain, kv_heads=2, head_dim=20, top_k=5)]):
            yield from cls._calls(make, spec, make.batches(variant))

    @classmethod
    def trial(cls, make: Inputs, spec: SparseAttentionSpec) -> Cases:
        return cls._calls(make, spec, make.trial_batches(spec.top_k))

    @staticmethod
    def _calls(make: Inputs, spec: SparseAttentionSpec, steps: Iterator[tuple[Batch, int, str]]) -> Cases:
        for batch, block_size, label in steps:
            query = make.normal(len(batch.slots), spec.heads, spec.head_dim)
            level(spec, query)
            arguments = {
                "query": query,
                "key_cache": make.cache(batch, block_size, spec.kv_heads, spec.head_dim),
                "value_cache": make.cache(batch, block_size, spec.kv_heads, spec.head_dim),
                "indices": example_indices(make, batch, spec.top_k),
                "batch": batch,
            }
            yield spec, arguments, label
