"""The two halves of sparse attention: an indexer that chooses positions, and latent attention over them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dlpatch.engines.shared.context import Context
from dlpatch.engines.shared.layers.attention import CacheRow
from dlpatch.kernels import contracts
from dlpatch.kernels.batch import Batch
from dlpatch.kernels.ops.sparse import int8

__all__ = ["CachedIndexer", "CachedInt8Indexer", "CachedInt8SparseAttention", "CachedSparseAttention"]


class CachedIndexer:
    """The cache write and the choice of positions of one indexer."""

    def __init__(self, context: Context, spec: contracts.IndexSpec) -> None:
        stored = contracts.IndexCacheSpec(dtype=spec.dtype, head_dim=spec.head_dim)
        self.rows = (CacheRow(1, spec.head_dim, spec.dtype),)
        self._write = context.build(contracts.IndexCacheWrite, stored)
        self._choose = context.build(contracts.IndexTopK, spec)

    def __call__(
        self, query: Tensor, key: Tensor, weights: Tensor, key_cache: Tensor, batch: Batch
    ) -> Tensor:
        """Returns the indices. No scale changes them, so weights may leave out any that is above zero."""
        self._write(key, key_cache, batch)
        return self._choose(query, weights, key_cache, batch)


class CachedSparseAttention:
    """The cache write and the attention of one sparse MLA layer, whose up-projections are absorbed."""

    def __init__(
        self, context: Context, spec: contracts.SparseLatentAttentionSpec, sinks: Tensor | None = None
    ) -> None:
        stored = contracts.LatentCacheSpec(
            dtype=spec.dtype, latent_dim=spec.latent_dim, rope_dim=spec.rope_dim
        )
        self.rows = tuple(CacheRow(1, size, spec.dtype) for size in (spec.latent_dim, spec.rope_dim))
        self._write = context.build(contracts.LatentCacheWrite, stored)
        contract: Any = contracts.SparseLatentAttention if sinks is None else contracts.SparseSinkAttention
        self._attend: Callable[..., Tensor] = context.build(contract, spec)
        self._sinks = () if sinks is None else (sinks,)

    def __call__(
        self,
        query_latent: Tensor,
        query_rope: Tensor,
        latent: Tensor,
        rope: Tensor,
        latent_cache: Tensor,
        rope_cache: Tensor,
        indices: Tensor,
        batch: Batch,
    ) -> Tensor:
        self._write(latent, rope, latent_cache, rope_cache, batch)
        return self._attend(query_latent, query_rope, latent_cache, rope_cache, indices, *self._sinks, batch)


def _hadamard(size: int) -> Tensor:
    """Returns Sylvester's orthonormal matrix. If size is no power of two, it is a diagonal of such blocks."""
    block, signs = size & -size, torch.ones(1, 1, dtype=torch.float32, device="cpu")
    while len(signs) < block:
        signs = torch.cat((torch.cat((signs, signs), 1), torch.cat((signs, -signs), 1)))
    return torch.kron(torch.eye(size // block, dtype=torch.float32, device="cpu"), signs * block**-0.5)


class CachedInt8Indexer:
    """A `CachedIndexer` that rounds each key, and each head of a query, to int8.

    Both are first turned by one matrix, which changes no score but spreads out any large channel.
    """

    def __init__(self, context: Context, spec: contracts.IndexSpec) -> None:
        keys, scales = (int8.RowSpec(dtype=spec.dtype, size=size) for size in (spec.head_dim, 2))
        self.rows = CacheRow(1, keys.size, torch.int8), CacheRow(1, scales.size, torch.int8)
        self._turn = _hadamard(spec.head_dim).to(context.device.torch_device, spec.dtype)
        self._round = context.build(int8.RoundRows, keys)
        self._write_keys = context.build(int8.ByteCacheWrite, keys)
        self._write_scales = context.build(int8.ByteCacheWrite, scales)
        self._choose = context.build(int8.Int8IndexTopK, spec)

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        weights: Tensor,
        key_cache: Tensor,
        scale_cache: Tensor,
        batch: Batch,
    ) -> Tensor:
        key, scales = self._round((key @ self._turn)[:, None])
        self._write_keys(key[:, 0], key_cache, batch)
        self._write_scales(int8.as_bytes(scales.half()), scale_cache, batch)
        query, query_scales = self._round(query @ self._turn)
        return self._choose(query, query_scales, weights, key_cache, scale_cache, batch)


class CachedInt8SparseAttention:
    """A `CachedSparseAttention` whose one cache holds the latent in int8, the rope key and the scales."""

    def __init__(self, context: Context, spec: contracts.SparseLatentAttentionSpec) -> None:
        self._tile, width = int8.latent_tile(spec), sum(int8.packed_widths(spec))
        self.rows = (CacheRow(1, width, torch.int8),)
        self._round = context.build(int8.RoundRows, int8.RowSpec(dtype=spec.dtype, size=self._tile))
        self._write = context.build(int8.ByteCacheWrite, int8.RowSpec(dtype=spec.dtype, size=width))
        self._attend = context.build(int8.Int8SparseLatentAttention, spec)

    def __call__(
        self,
        query_latent: Tensor,
        query_rope: Tensor,
        latent: Tensor,
        rope: Tensor,
        cache: Tensor,
        indices: Tensor,
        batch: Batch,
    ) -> Tensor:
        tiles, scales = self._round(latent.unflatten(1, (-1, self._tile)))
        self._write(int8.packed_latent(tiles, scales, rope), cache, batch)
        return self._attend(query_latent, query_rope, cache, indices, batch)
