"""Attention over one rank's shard of the cache."""

from __future__ import annotations

from functools import cached_property

import torch
from torch import Tensor

from dlpatch.kernels import contracts
from dlpatch.kernels.batch import Batch
from dlpatch.kernels.ops.shards.attention import no_tokens
from dlpatch.vendors.cpu.kernels.attention import pages
from dlpatch.vendors.cpu.launch import Kernel

__all__ = ["KERNELS"]

_CHOSEN_SLOTS = Kernel("chosen_slots")


def _attend(kernel: Kernel, query: Tensor, own: Batch, **operands: Tensor) -> tuple[Tensor, Tensor]:
    output, logs = no_tokens(query)
    kernel.run(query=query, output=output, logs=logs, **pages(own), **operands)
    return output, logs


class ShardAttention(contracts.ShardAttention):
    @cached_property
    def _kernel(self) -> Kernel:
        return Kernel("paged_attention", scale=self.spec.scale, soft_cap=self.spec.soft_cap or 0)

    def __call__(
        self, query: Tensor, key_cache: Tensor, value_cache: Tensor, batch: Batch
    ) -> tuple[Tensor, Tensor]:
        own = self.spec.own_part(batch)
        return _attend(self._kernel, query, own, key_cache=key_cache, value_cache=value_cache)


class ShardLatentAttention(contracts.ShardLatentAttention):
    @cached_property
    def _kernel(self) -> Kernel:
        return Kernel("paged_attention", scale=self.spec.scale)

    def __call__(
        self, query_latent: Tensor, query_rope: Tensor, latent_cache: Tensor, rope_cache: Tensor, batch: Batch
    ) -> tuple[Tensor, Tensor]:
        caches = {"key_cache": latent_cache, "value_cache": latent_cache, "rope_cache": rope_cache}
        return _attend(self._kernel, query_latent, self.spec.own_part(batch), query_rope=query_rope, **caches)


class ShardSparseAttention(contracts.ShardSparseAttention):
    """Each token decodes over blocks that are single slots: those that it has chosen, and this rank holds."""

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
        batch: Batch,
    ) -> tuple[Tensor, Tensor]:
        slots, counts = torch.empty_like(indices), indices.new_empty(len(indices))
        _CHOSEN_SLOTS.run(
            cache=latent_cache,
            other_cache=rope_cache,
            indices=self.spec.own_positions(indices),
            slots=slots,
            counts=counts,
            **pages(batch) | {"kv_lens": None},
        )
        latents, ropes = (cache.flatten(0, 1).unsqueeze(1) for cache in (latent_cache, rope_cache))
        caches = {"key_cache": latents, "value_cache": latents, "rope_cache": ropes}
        chosen = batch.derived(block_table=slots, device_kv_lens=counts)
        return _attend(self._kernel, query_latent, chosen, query_rope=query_rope, **caches)


KERNELS = (ShardAttention, ShardLatentAttention, ShardSparseAttention)
