"""The indexer of DeepSeek-V3.2 and GLM-5, which chooses what a token attends to, and its cache."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from dlpatch.kernels import state
from dlpatch.kernels.batch import Batch
from dlpatch.kernels.graph import refuse_capture
from dlpatch.kernels.inputs import Inputs
from dlpatch.kernels.op import Cases, Op, Spec

__all__ = [
    "IndexCacheSpec",
    "IndexCacheWrite",
    "IndexSpec",
    "IndexTopK",
    "best_positions",
    "by_score",
    "index_scores",
]

# The most products of a query's head and a key that the reference holds at once.
_SCORES_PER_CHUNK = 1 << 24


@dataclass(frozen=True, kw_only=True)
class IndexCacheSpec(Spec):
    head_dim: int


@dataclass(frozen=True, kw_only=True)
class IndexSpec(Spec):
    heads: int
    head_dim: int
    top_k: int


class IndexCacheWrite(Op[IndexCacheSpec]):
    """Stores the indexer's key [tokens, head_dim] at `batch.slots`, in a cache with one head."""

    name = "index_cache_write"
    caches = ("key_cache",)
    state_kind = state.PagedCache()

    def __call__(self, key: Tensor, key_cache: Tensor, batch: Batch) -> None:
        state.write(key_cache, key, batch.slots, self.limits.cache_layout)

    @classmethod
    def tolerance(cls, dtype: torch.dtype) -> float:
        return 0.0

    @classmethod
    def cases(cls, make: Inputs) -> Cases:
        for variant, dim in enumerate((128, 48)):
            yield from cls._calls(make, IndexCacheSpec(dtype=make.dtype, head_dim=dim), make.batches(variant))

    @classmethod
    def trial(cls, make: Inputs, spec: IndexCacheSpec) -> Cases:
        return cls._calls(make, spec, make.trial_batches())

    @staticmethod
    def _calls(make: Inputs, spec: IndexCacheSpec, steps: Iterator[tuple[Batch, int, str]]) -> Cases:
        for batch, block_size, label in steps:
            key = make.normal(len(batch.slots), spec.head_dim + 16)[:, : spec.head_dim]
            cache = make.cache(batch, block_size, 1, spec.head_dim)
            yield spec, {"key": key, "key_cache": cache, "batch": batch}, label


def index_scores(
    query: Tensor, weights: Tensor, read: Callable[[Tensor, Tensor], Tensor], batch: Batch
) -> Iterator[Tensor]:
    """Yields [tokens, positions] for consecutive tokens. A position after a token's own is -inf.

    `read` takes a block table and positions, and returns the keys as `state.read` does.
    """
    for row, (new, total) in enumerate(zip(batch.query_lens, batch.kv_lens, strict=True)):
        positions, first = torch.arange(total, device=query.device), batch.query_starts[row]
        keys = read(batch.block_table[row : row + 1], positions[None])[0, :, 0].float()
        step = max(1, _SCORES_PER_CHUNK // (total * query.shape[1]))
        for begin in range(0, new, step):
            count = min(step, new - begin)
            tokens, own = (
                slice(first + begin, first + begin + count),
                positions[total - new + begin :][:count],
            )
            scores = weights[tokens, None].float() @ (query[tokens].float() @ keys.T).relu()
            yield scores[:, 0].masked_fill(positions > own[:, None], -torch.inf)


def best_positions(all_scores: Iterable[Tensor], top_k: int, device: torch.device) -> Tensor:
    """Returns the result of `IndexTopK`, given `index_scores`."""
    refuse_capture("the indexer runs the reference, whose shapes follow the lengths")
    results = [torch.empty(0, top_k, dtype=torch.int32, device=device)]
    for scores in all_scores:
        best, positions = scores.topk(min(top_k, scores.shape[1]))
        positions = positions.int().masked_fill(best == -torch.inf, -1)
        results.append(functional.pad(positions, (0, top_k - positions.shape[1]), value=-1))
    return torch.cat(results)


def by_score(result: Tensor, all_scores: Iterable[Tensor]) -> list[Tensor]:
    """Makes positions comparable by their scores, because kernels may break a tie either way."""
    chosen, first = [torch.zeros(result[:0].shape, device=result.device)], 0
    for scores in all_scores:
        own, first = result[first : first + len(scores)].long(), first + len(scores)
        chosen.append(scores.gather(1, own.clamp(min=0)).masked_fill(own < 0, -torch.inf))
    ordered = result.sort(-1).values
    repeats = (ordered[:, 1:] == ordered[:, :-1]) & (ordered[:, 1:] >= 0)
    return [torch.cat(chosen).sort(-1).values, (result < 0).float(), repeats.float()]


class IndexTopK(Op[IndexSpec]):
    """Returns int32 [tokens, top_k]: each token's best positions, up to its own, in any order.

    A token with fewer positions has all of them first, and then -1. query is [tokens, heads, head_dim], and
    weights is [tokens, heads], in float32 or the spec's dtype. A position's score is the sum over heads of
    weight * relu(query @ key). This step's keys are already in the cache. In a graph, only
    `device_kv_lens` follows the lengths.
    """

    name = "index_top_k"
    caches = ("key_cache",)
    state_kind = state.PagedCache()

    def _scores(self, query: Tensor, weights: Tensor, key_cache: Tensor, batch: Batch) -> Iterator[Tensor]:
        read = partial(state.read, key_cache, layout=self.limits.cache_layout)
        return index_scores(query, weights, read, batch)

    def __call__(self, query: Tensor, weights: Tensor, key_cache: Tensor, batch: Batch) -> Tensor:
        return best_positions(self._scores(query, weights, key_cache, batch), self.spec.top_k, query.device)

    def comparable(self, result: Any, arguments: Mapping[str, Any]) -> list[Tensor]:
        given = [arguments[name] for name in ("query", "weights", "key_cache", "batch")]
        return by_score(result, self._scores(*given))

    @classmethod
    def cases(cls, make: Inputs) -> Cases:
        plain = IndexSpec(dtype=make.dtype, heads=8, head_dim=128, top_k=32)
        for variant, spec in enumerate(
            [plain, replace(plain, heads=3, head_dim=48, top_k=5), replace(plain, top_k=256)]
        ):
            yield from cls._calls(make, spec, make.batches(variant), torch.float32 if variant else make.dtype)

    @classmethod
    def trial(cls, make: Inputs, spec: IndexSpec) -> Cases:
        return cls._calls(make, spec, make.trial_batches(spec.top_k), make.dtype)

    @staticmethod
    def _calls(
        make: Inputs, spec: IndexSpec, steps: Iterator[tuple[Batch, int, str]], dtype: torch.dtype
    ) -> Cases:
        for batch, block_size, label in steps:
            query = make.fused(len(batch.slots), (spec.heads, 1), spec.head_dim)[0]
            weights = make.normal(len(batch.slots), spec.heads, scale=0.1, dtype=dtype)
            cache = make.cache(batch, block_size, 1, spec.head_dim)
            yield spec, {"query": query, "weights": weights, "key_cache": cache, "batch": batch}, label
