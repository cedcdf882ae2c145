"""The indexers, attention over the positions that they choose, and the pooling of tokens into entries."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from dlpatch.kernels import contracts
from dlpatch.kernels.op import Op
from dlpatch.vendors.cpu.kernels.attention import for_each_token, pages
from dlpatch.vendors.cpu.kernels.shapes import as_head_rows
from dlpatch.vendors.cpu.launch import Kernel

__all__ = ["KERNELS"]

_INDEX_CACHE_WRITE = Kernel("index_cache_write")
_POOL_TOKENS = Kernel("pool_tokens")
_CHOSEN_SLOTS = Kernel("chosen_slots")


class IndexCacheWrite(contracts.IndexCacheWrite):
    def __call__(self, key: Tensor, key_cache: Tensor, batch: contracts.Batch) -> None:
        _INDEX_CACHE_WRITE.run(key=as_head_rows(key), key_cache=key_cache, slots=batch.slots)


class _Indexer(Op[Any]):
    @property
    def _pool(self) -> int:
        return self.spec.pool if isinstance(self, contracts.PooledTopK) else 1

    @cached_property
    def _kernel(self) -> Kernel:
        return Kernel("index_top_k", pool=self._pool)

    def __call__(self, query: Tensor, weights: Tensor, key_cache: Tensor, batch: contracts.Batch) -> Tensor:
        indices = query.new_empty((len(query), self.spec.top_k + self._pool - 1), dtype=torch.int32)
        self._kernel.run(query=query, weights=weights, indices=indices, key_cache=key_cache, **pages(batch))
        return indices


class IndexTopK(_Indexer, contracts.IndexTopK):
    pass


class PooledTopK(_Indexer, contracts.PooledTopK):
    pass


class PoolTokens(contracts.PoolTokens):
    def __call__(self, cache: Tensor, bias: Tensor, batch: contracts.Batch) -> Tensor:
        output = cache.new_empty((len(batch.slots), self.spec.size))
        _POOL_TOKENS.run(cache=cache, output=output, bias=bias, **pages(batch))
        return output


class _OverChosen(Op[Any]):
    """Each token decodes as a sequence of its own, whose blocks are the single slots that it has chosen."""

    @cached_property
    def _kernel(self) -> Kernel:
        return Kernel("paged_attention", scale=self.spec.scale)

    def _attend(
        self,
        query: Tensor,
        caches: dict[str, Tensor],
        indices: Tensor,
        batch: contracts.Batch,
        kv_lens: Tensor | None,
        **operands: Tensor,
    ) -> Tensor:
        """`caches` have the native op's names. Without `kv_lens`, the table bounds the indices."""
        slots, counts = indices.new_empty(indices.shape), indices.new_empty(len(indices))
        starts = batch.device_query_starts
        _CHOSEN_SLOTS.run(
            cache=caches["key_cache"],
            other_cache=caches.get("rope_cache", caches["value_cache"]),
            indices=indices,
            slots=slots,
            counts=counts,
            query_starts=starts,
            block_table=batch.block_table,
            kv_lens=kv_lens,
        )
        if not batch.is_decode:
            starts = torch.arange(len(indices) + 1, dtype=torch.int32, device="cpu")
        operands |= {name: cache.flatten(0, 1).unsqueeze(1) for name, cache in caches.items()}
        output = query.new_empty(query.shape)
        self._kernel.run(
            query=query, output=output, query_starts=starts, block_table=slots, kv_lens=counts, **operands
        )
        return output


def _latent(latent_cache: Tensor, rope_cache: Tensor) -> dict[str, Tensor]:
    return {"key_cache": latent_cache, "value_cache": latent_cache, "rope_cache": rope_cache}


class SparseLatentAttention(_OverChosen, contracts.SparseLatentAttention):
    def __call__(
        self,
        query_latent: Tensor,
        query_rope: Tensor,
        latent_cache: Tensor,
        rope_cache: Tensor,
        indices: Tensor,
        batch: contracts.Batch,
    ) -> Tensor:
        caches = _latent(latent_cache, rope_cache)
        return self._attend(query_latent, caches, indices, batch, batch.device_kv_lens, query_rope=query_rope)


class SparseSinkAttention(_OverChosen, contracts.SparseSinkAttention):
    def __call__(
        self,
        query_latent: Tensor,
        query_rope: Tensor,
        latent_cache: Tensor,
        rope_cache: Tensor,
        indices: Tensor,
        sinks: Tensor,
        batch: contracts.Batch,
    ) -> Tensor:
        caches = _latent(latent_cache, rope_cache)
        operands = {"query_rope": query_rope, "sinks": for_each_token(sinks, query_latent)}
        return self._attend(query_latent, caches, indices, batch, batch.device_kv_lens, **operands)


class SparseAttention(_OverChosen, contracts.SparseAttention):
    def __call__(
        self, query: Tensor, key_cache: Tensor, value_cache: Tensor, indices: Tensor, batch: contracts.Batch
    ) -> Tensor:
        caches = {"key_cache": key_cache, "value_cache": value_cache}
        return self._attend(query, caches, indices, batch, batch.device_kv_lens)


class PartialAttention(_OverChosen, contracts.PartialAttention):
    def __call__(
        self, query: Tensor, cache: Tensor, indices: Tensor, batch: contracts.Batch
    ) -> tuple[Tensor, Tensor]:
        logs = query.new_empty(query.shape[:2], dtype=torch.float32)
        caches = {"key_cache": cache, "value_cache": cache}
        # The cache may hold entries instead of tokens, so the batch's lengths do not bound the indices.
        return self._attend(query, caches, indices, batch, None, logs=logs), logs


KERNELS = (
    IndexCacheWrite,
    IndexTopK,
    PooledTopK,
    PoolTokens,
    SparseLatentAttention,
    SparseSinkAttention,
    SparseAttention,
    PartialAttention,
)
