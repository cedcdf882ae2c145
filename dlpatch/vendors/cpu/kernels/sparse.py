"""The indexer, and attention over the positions that it chooses."""

from __future__ import annotations

from functools import cached_property

import torch
from torch import Tensor

from dlpatch.kernels import contracts
from dlpatch.vendors.cpu.kernels.attention import pages
from dlpatch.vendors.cpu.kernels.shapes import as_head_rows
from dlpatch.vendors.cpu.launch import Kernel

__all__ = ["KERNELS"]

_INDEX_CACHE_WRITE = Kernel("index_cache_write")
_INDEX_TOP_K = Kernel("index_top_k")
_CHOSEN_SLOTS = Kernel("chosen_slots")


class IndexCacheWrite(contracts.IndexCacheWrite):
    def __call__(self, key: Tensor, key_cache: Tensor, batch: contracts.Batch) -> None:
        _INDEX_CACHE_WRITE.run(key=as_head_rows(key), key_cache=key_cache, slots=batch.slots)


class IndexTopK(contracts.IndexTopK):
    def __call__(self, query: Tensor, weights: Tensor, key_cache: Tensor, batch: contracts.Batch) -> Tensor:
        indices = query.new_empty((len(query), self.spec.top_k), dtype=torch.int32)
        _INDEX_TOP_K.run(query=query, weights=weights, indices=indices, key_cache=key_cache, **pages(batch))
        return indices


class SparseLatentAttention(contracts.SparseLatentAttention):
    """Each token decodes as a sequence of its own, whose blocks are the single slots that it has chosen."""

    @cached_property
    def _kernel(self) -> Kernel:
        return Kernel("paged_attention", scale=self.spec.scale)

    def __call__(
        self,
        query_latent: Tensor,
        query_rope: Tensor,
        latent_cache: Tensor,
        rope_cache: Tensor,
        indices: Tensor,
        batch: contracts.Batch,
    ) -> Tensor:
        slots, counts = indices.new_empty(indices.shape), indices.new_empty(len(indices))
        caches = {"latent_cache": latent_cache, "rope_cache": rope_cache}
        _CHOSEN_SLOTS.run(indices=indices, slots=slots, counts=counts, **caches, **pages(batch))
        latent, rope = (cache.flatten(0, 1).unsqueeze(1) for cache in caches.values())
        starts = batch.device_query_starts
        if not batch.is_decode:
            starts = torch.arange(len(indices) + 1, dtype=torch.int32, device="cpu")
        output = query_latent.new_empty(query_latent.shape)
        self._kernel.run(
            query=query_latent,
            query_rope=query_rope,
            output=output,
            query_starts=starts,
            key_cache=latent,
            value_cache=latent,
            rope_cache=rope,
            block_table=slots,
            kv_lens=counts,
        )
        return output


KERNELS = (IndexCacheWrite, IndexTopK, SparseLatentAttention)
