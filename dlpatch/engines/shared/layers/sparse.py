"""The two halves of sparse attention: an indexer that chooses positions, and latent attention over them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from dlpatch.engines.shared.context import Context
from dlpatch.engines.shared.layers.attention import CacheRow
from dlpatch.kernels import contracts
from dlpatch.kernels.batch import Batch

__all__ = ["CachedIndexer", "CachedSparseAttention"]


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
