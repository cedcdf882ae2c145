"""Sparse attention over int8 caches, whose scales are found token by token and stored beside the values.

Every cache here is int8 with one head. A float in it is stored as its bytes.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from dlpatch.kernels import state
from dlpatch.kernels.batch import Batch
from dlpatch.kernels.inputs import TRIAL_TOKENS, Inputs
from dlpatch.kernels.op import Cases, Op, Spec
from dlpatch.kernels.ops.attention import LatentAttentionSpec, attend, level
from dlpatch.kernels.ops.sparse.attention import SparseLatentAttentionSpec, example_indices, read_chosen
from dlpatch.kernels.ops.sparse.indexer import IndexSpec, best_positions, by_score, index_scores

__all__ = [
    "ByteCacheWrite",
    "Int8IndexTopK",
    "Int8SparseLatentAttention",
    "RoundRows",
    "RowSpec",
    "as_bytes",
    "latent_tile",
    "packed_latent",
    "packed_widths",
]

_Steps = Iterable[tuple[Batch, int, str]]
_WIDEST_TILE = 128
_LEAST_SCALE = 1e-30


@dataclass(frozen=True, kw_only=True)
class RowSpec(Spec):
    size: int


def as_bytes(x: Tensor) -> Tensor:
    """Returns the bytes of each row of a matrix."""
    # A contiguous tensor's axis of one value may have any stride, which `view` does not take.
    return x.contiguous().as_strided(x.shape, (x.shape[1], 1)).view(torch.int8)


def latent_tile(spec: LatentAttentionSpec) -> int:
    """Returns how many neighbouring channels of a latent share a scale."""
    return math.gcd(spec.latent_dim, _WIDEST_TILE)


def packed_widths(spec: LatentAttentionSpec) -> list[int]:
    """Returns the bytes of each part of `packed_latent`."""
    return [spec.latent_dim, spec.rope_dim * spec.dtype.itemsize, spec.latent_dim // latent_tile(spec) * 4]


def packed_latent(tiles: Tensor, scales: Tensor, rope: Tensor) -> Tensor:
    """Joins each token's rounded tiles, its rope key and the tiles' float32 scales, in that order."""
    return torch.cat((tiles.flatten(1), as_bytes(rope), as_bytes(scales)), 1)


def _rounded(x: Tensor) -> tuple[Tensor, Tensor]:
    x = x.float()
    scales = x.abs().amax(-1) / 127
    return (x / scales.clamp(min=_LEAST_SCALE)[..., None]).round().to(torch.int8), scales


def _example_rows(make: Inputs, tokens: int, rows: int, size: int) -> Tensor:
    """Each row has a size of its own, so that another row's scale does not fit it."""
    return make.normal(tokens, rows, size) * make.normal(tokens, rows, 1, scale=0.3).exp()


def _cache_of(make: Inputs, batch: Batch, block_size: int, rows: Tensor) -> Tensor:
    return make.holding(batch, block_size, rows[:, None], make.limits.cache_layout)


class RoundRows(Op[RowSpec]):
    """Rounds x [tokens, rows, size] to int8. Returns that, and the float32 scales [tokens, rows].

    A row's scale is its largest magnitude over 127, and a value becomes the whole number nearest x / scale.
    """

    name = "round_rows"

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return _rounded(x)

    def comparable(self, result: Any, arguments: Mapping[str, Any]) -> list[Tensor]:
        # A tie may go either way, so what counts is how far a value lies beyond half a step.
        values, scales = result
        errors = (values.float() * scales[..., None] - arguments["x"].float()).abs()
        return [(errors / scales.clamp(min=_LEAST_SCALE)[..., None]).clamp(min=0.5), scales]

    @classmethod
    def tolerance(cls, dtype: torch.dtype) -> float:
        return 1e-3

    @classmethod
    def cases(cls, make: Inputs) -> Cases:
        for tokens, rows, size in (33, 32, 128), (130, 4, 128), (1, 1, 48), (0, 4, 128):
            x = _example_rows(make, tokens, rows + 1, size)[:, :rows]
            x[2:3] = 0
            yield RowSpec(dtype=make.dtype, size=size), {"x": x}, f"{tokens} tokens of {rows} rows"

    @classmethod
    def trial(cls, make: Inputs, spec: RowSpec) -> Cases:
        yield spec, {"x": _example_rows(make, TRIAL_TOKENS, 4, spec.size)}, f"{TRIAL_TOKENS} tokens"


class ByteCacheWrite(Op[RowSpec]):
    """Stores int8 rows [tokens, size] at `batch.slots`."""

    name = "byte_cache_write"
    caches = ("cache",)
    state_kind = state.PagedCache()

    def __call__(self, rows: Tensor, cache: Tensor, batch: Batch) -> None:
        state.write(cache, rows, batch.slots, self.limits.cache_layout)

    @classmethod
    def tolerance(cls, dtype: torch.dtype) -> float:
        return 0.0

    @classmethod
    def cases(cls, make: Inputs) -> Cases:
        for variant, size in enumerate((656, 128, 2)):
            yield from cls._calls(make, RowSpec(dtype=make.dtype, size=size), make.batches(variant))

    @classmethod
    def trial(cls, make: Inputs, spec: RowSpec) -> Cases:
        return cls._calls(make, spec, make.trial_batches())

    @staticmethod
    def _calls(make: Inputs, spec: RowSpec, steps: _Steps) -> Cases:
        for batch, block_size, label in steps:
            rows, held = (
                make.integers(-128, 127, count, spec.size, dtype=torch.int8)
                for count in (len(batch.slots), sum(batch.kv_lens))
            )
            yield (
                spec,
                {"rows": rows, "cache": _cache_of(make, batch, block_size, held), "batch": batch},
                label,
            )


class Int8IndexTopK(Op[IndexSpec]):
    """Computes `IndexTopK` for a query and keys that `RoundRows` has rounded.

    query_scales is float32 [tokens, heads]. scale_cache is two bytes wide, and has each key's float16 scale.
    A kernel may multiply the weights and query_scales in float16.
    """

    name = "int8_index_top_k"
    caches = ("key_cache", "scale_cache")
    state_kind = state.PagedCache()

    def _scores(
        self,
        query: Tensor,
        query_scales: Tensor,
        weights: Tensor,
        key_cache: Tensor,
        scale_cache: Tensor,
        batch: Batch,
    ) -> Iterator[Tensor]:
        def read(table: Tensor, positions: Tensor) -> Tensor:
            layout = self.limits.cache_layout
            keys, scales = (state.read(cache, table, positions, layout) for cache in (key_cache, scale_cache))
            return keys.float() * scales.contiguous().view(torch.float16).float()

        return index_scores(query, weights.float() * query_scales, read, batch)

    def __call__(
        self,
        query: Tensor,
        query_scales: Tensor,
        weights: Tensor,
        key_cache: Tensor,
        scale_cache: Tensor,
        batch: Batch,
    ) -> Tensor:
        scores = self._scores(query, query_scales, weights, key_cache, scale_cache, batch)
        return best_positions(scores, self.spec.top_k, query.device)

    def comparable(self, result: Any, arguments: Mapping[str, Any]) -> list[Tensor]:
        return by_score(result, self._scores(**arguments))

    @classmethod
    def cases(cls, make: Inputs) -> Cases:
        plain = IndexSpec(dtype=make.dtype, heads=8, head_dim=128, top_k=32)
        specs = [plain, replace(plain, heads=3, head_dim=48, top_k=5), replace(plain, top_k=256)]
        for variant, spec in enumerate(specs):
            yield from cls._calls(make, spec, make.batches(variant))

    @classmethod
    def trial(cls, make: Inputs, spec: IndexSpec) -> Cases:
        return cls._calls(make, spec, make.trial_batches(spec.top_k))

    @staticmethod
    def _calls(make: Inputs, spec: IndexSpec, steps: _Steps) -> Cases:
        for batch, block_size, label in steps:
            query, query_scales = _rounded(_example_rows(make, len(batch.slots), spec.heads, spec.head_dim))
            keys, scales = _rounded(_example_rows(make, sum(batch.kv_lens), 1, spec.head_dim))
            arguments = {
                "query": query,
                "query_scales": query_scales,
                "weights": make.normal(len(batch.slots), spec.heads + 1, scale=0.1)[:, 1:],
                "key_cache": _cache_of(make, batch, block_size, keys[:, 0]),
                "scale_cache": _cache_of(make, batch, block_size, as_bytes(scales.half())),
                "batch": batch,
            }
            yield spec, arguments, label


class Int8SparseLatentAttention(Op[SparseLatentAttentionSpec]):
    """Computes `SparseLatentAttention` over a cache of `packed_latent` rows. The query is not rounded.

    `RoundRows` has rounded each tile of a latent: 128 channels, or the largest divisor of 128 that fits.
    """

    name = "int8_sparse_latent_attention"
    caches = ("cache",)
    state_kind = state.PagedCache()

    def __call__(
        self, query_latent: Tensor, query_rope: Tensor, cache: Tensor, indices: Tensor, batch: Batch
    ) -> Tensor:
        spec, output = self.spec, query_latent.new_empty(query_latent.shape)
        if not batch.static:
            indices = indices[:, : max(batch.kv_lens, default=1)]
        for tokens, (rows,) in read_chosen([cache], indices, batch, self.limits.cache_layout):
            values, rope, scales = rows.split_with_sizes(packed_widths(spec), -1)
            tiles = values.float().unflatten(-1, (-1, latent_tile(spec)))
            latent = (tiles * _from_bytes(scales, torch.float32)[..., None]).flatten(-2)
            keys = torch.cat((latent, _from_bytes(rope, spec.dtype).float()), -1)
            query = torch.cat((query_latent[tokens], query_rope[tokens]), -1)[:, None]
            output[tokens] = attend(query, keys, latent, indices[tokens, None] < 0, spec.scale)
        return output

    @classmethod
    def cases(cls, make: Inputs) -> Cases:
        for variant, (latent, rope, top_k) in enumerate([(512, 64, 32), (96, 16, 5)]):
            spec = SparseLatentAttentionSpec(
                dtype=make.dtype, heads=2, latent_dim=latent, rope_dim=rope, scale=0.07, top_k=top_k
            )
            yield from cls._calls(make, spec, make.batches(variant))

    @classmethod
    def trial(cls, make: Inputs, spec: SparseLatentAttentionSpec) -> Cases:
        return cls._calls(make, spec, make.trial_batches(spec.top_k))

    @staticmethod
    def _calls(make: Inputs, spec: SparseLatentAttentionSpec, steps: _Steps) -> Cases:
        tile = latent_tile(spec)
        for batch, block_size, label in steps:
            query = make.normal(len(batch.slots), spec.heads, spec.latent_dim + spec.rope_dim)
            level(spec, query)
            tokens = sum(batch.kv_lens)
            tiles, scales = _rounded(_example_rows(make, tokens, spec.latent_dim // tile, tile))
            rows = packed_latent(tiles, scales, make.normal(tokens, spec.rope_dim))
            arguments = {
                "query_latent": query[..., : spec.latent_dim],
                "query_rope": query[..., spec.latent_dim :],
                "cache": _cache_of(make, batch, block_size, rows),
                "indices": example_indices(make, batch, spec.top_k),
                "batch": batch,
            }
            yield spec, arguments, label


def _from_bytes(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format).view(dtype)
