"""The paged cache.

Each cache is contiguous and has the shape [blocks, block_size, heads, dim]. The order of the values inside
a block is the vendor's (`Limits.cache_layout`), so an engine may copy whole blocks, and nothing smaller.
"""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from dlpatch.kernels.batch import Batch
from dlpatch.kernels.limits import CacheLayout
from dlpatch.kernels.op import Op, Spec

NZ_TILE = 16


@dataclass(frozen=True, kw_only=True)
class CacheSpec(Spec):
    kv_heads: int
    head_dim: int


@dataclass(frozen=True, kw_only=True)
class LatentCacheSpec(Spec):
    latent_dim: int
    rope_dim: int


def as_stored(cache: Tensor, layout: CacheLayout) -> Tensor:
    """A contiguous view whose axes are those of the layout. Rows that NZ cannot tile stay token-major."""
    blocks, block_size, heads, dim = cache.shape
    if layout == "head_major":
        return cache.view(blocks, heads, block_size, dim)
    if layout == "nz" and heads * dim % NZ_TILE == 0:
        return cache.view(blocks, heads * dim // NZ_TILE, block_size, NZ_TILE)
    return cache


def _by_token(cache: Tensor, layout: CacheLayout) -> Tensor:
    stored = as_stored(cache, layout)
    return cache if stored is cache else stored.transpose(1, 2)


def write(cache: Tensor, values: Tensor, slots: Tensor, layout: CacheLayout) -> None:
    """Stores a row of `values` in each slot."""
    rows, slots, block_size = _by_token(cache, layout), slots.long(), cache.shape[1]
    rows[slots // block_size, slots % block_size] = values.reshape(slots.shape[0], *rows.shape[2:])


def read(cache: Tensor, block_table: Tensor, positions: Tensor, layout: CacheLayout) -> Tensor:
    """The tokens at int64 `positions` [sequences, n], as [sequences, n, heads, dim]."""
    block_size = cache.shape[1]
    blocks = block_table.gather(1, positions // block_size).long()
    rows = _by_token(cache, layout)[blocks, positions % block_size]
    return rows.reshape(*positions.shape, *cache.shape[2:])


class CacheWrite(Op[CacheSpec]):
    """Stores key and value [tokens, kv_heads, head_dim] at `batch.slots`."""

    name = "cache_write"
    caches = ("key_cache", "value_cache")

    def __call__(
        self, key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, batch: Batch
    ) -> None:
        write(key_cache, key, batch.slots, self.limits.cache_layout)
        write(value_cache, value, batch.slots, self.limits.cache_layout)


class LatentCacheWrite(Op[LatentCacheSpec]):
    """Stores MLA's normalised latent [tokens, latent_dim] and turned rope key [tokens, rope_dim].

    Each has a cache of its own with one head, as kernels that take them apart need both contiguous.
    """

    name = "latent_cache_write"
    caches = ("latent_cache", "rope_cache")

    def __call__(
        self, latent: Tensor, rope: Tensor, latent_cache: Tensor, rope_cache: Tensor, batch: Batch
    ) -> None:
        write(latent_cache, latent, batch.slots, self.limits.cache_layout)
        write(rope_cache, rope, batch.slots, self.limits.cache_layout)
