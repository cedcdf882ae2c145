"""Attention layers that write their step to the cache and then attend over it."""

from __future__ import annotations

from torch import Tensor

from dlpatch.engines.shared.context import Context
from dlpatch.kernels import contracts
from dlpatch.kernels.batch import Batch

__all__ = ["CachedAttention", "CachedLatentAttention"]


class CachedAttention:
    """The cache write and the paged attention of one layer."""

    def __init__(
        self, context: Context, spec: contracts.AttentionSpec | contracts.ChunkedAttentionSpec
    ) -> None:
        stored = contracts.CacheSpec(dtype=spec.dtype, kv_heads=spec.kv_heads, head_dim=spec.head_dim)
        self._write = context.build(contracts.CacheWrite, stored)
        self._attend: contracts.PagedAttention | contracts.ChunkedAttention
        if isinstance(spec, contracts.ChunkedAttentionSpec):
            self._attend = context.build(contracts.ChunkedAttention, spec)
        else:
            self._attend = context.build(contracts.PagedAttention, spec)

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, batch: Batch
    ) -> Tensor:
        self._write(key, value, key_cache, value_cache, batch)
        return self._attend(query, key, value, key_cache, value_cache, batch)


class CachedLatentAttention:
    """The cache write and the attention of one MLA layer, whose up-projections are absorbed."""

    def __init__(self, context: Context, spec: contracts.LatentAttentionSpec) -> None:
        self.sizes = [spec.latent_dim, spec.rope_dim]
        stored = contracts.LatentCacheSpec(
            dtype=spec.dtype, latent_dim=spec.latent_dim, rope_dim=spec.rope_dim
        )
        self._write = context.build(contracts.LatentCacheWrite, stored)
        self._attend = context.build(contracts.LatentAttention, spec)

    def __call__(
        self,
        query_latent: Tensor,
        query_rope: Tensor,
        latent: Tensor,
        rope: Tensor,
        latent_cache: Tensor,
        rope_cache: Tensor,
        batch: Batch,
    ) -> Tensor:
        self._write(latent, rope, latent_cache, rope_cache, batch)
        return self._attend(query_latent, query_rope, latent_cache, rope_cache, batch)

    def split_cache(self, joined: Tensor, block_size: int) -> list[Tensor]:
        """Views memory that an engine laid out for whole keys as two caches: all latents, then all rope keys.

        Whoever copies blocks must take them from these views.
        """
        slots = joined.numel() // sum(self.sizes)
        parts = joined.view(-1).split_with_sizes([slots * size for size in self.sizes])
        return [part.view(-1, block_size, 1, size) for part, size in zip(parts, self.sizes, strict=True)]

    def joined(self, query: Tensor, key: Tensor, caches: list[Tensor], batch: Batch) -> Tensor:
        """Attends with heads that hold the latent part and then the rope part. `key` has one head."""
        query_latent, query_rope = query.split_with_sizes(self.sizes, -1)
        latent, rope = key[:, 0].split_with_sizes(self.sizes, -1)
        return self(query_latent, query_rope, latent, rope, caches[0], caches[1], batch)
