"""Cache writes and attention."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate

import torch
from torch import Tensor

from dlpatch.kernels import contracts
from dlpatch.vendors.cpu import launch
from dlpatch.vendors.cpu.kernels.shapes import as_head_rows
from dlpatch.vendors.cpu.launch import Kernel, header

__all__ = ["KERNELS"]

_CACHE_WRITE = header(Kernel.CACHE_WRITE)


class CacheWrite(contracts.CacheWrite):
    def __call__(
        self, key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, batch: contracts.Batch
    ) -> None:
        launch.run(_CACHE_WRITE, key, value, key_cache, value_cache, batch.slots)


class LatentCacheWrite(contracts.LatentCacheWrite):
    def __call__(
        self, latent: Tensor, rope: Tensor, latent_cache: Tensor, rope_cache: Tensor, batch: contracts.Batch
    ) -> None:
        launch.run(
            _CACHE_WRITE, as_head_rows(latent), as_head_rows(rope), latent_cache, rope_cache, batch.slots
        )


def _attend(
    settings: bytes, query: Tensor, keys: Tensor, values: Tensor, batch: contracts.Batch, *rope: Tensor
) -> Tensor:
    output = query.new_empty(query.shape)
    lookup = batch.block_table, batch.device_kv_lens
    launch.run(settings, query, output, batch.device_query_starts, keys, values, *lookup, *rope)
    return output


class PagedAttention(contracts.PagedAttention):
    @cached_property
    def _settings(self) -> bytes:
        spec = self.spec
        return header(Kernel.PAGED_ATTENTION, [spec.sliding_window or 0], [spec.scale, spec.soft_cap or 0])

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_cache: Tensor,
        value_cache: Tensor,
        batch: contracts.Batch,
    ) -> Tensor:
        return _attend(self._settings, query, key_cache, value_cache, batch)


class LatentAttention(contracts.LatentAttention):
    def __call__(
        self,
        query_latent: Tensor,
        query_rope: Tensor,
        latent_cache: Tensor,
        rope_cache: Tensor,
        batch: contracts.Batch,
    ) -> Tensor:
        settings = header(Kernel.PAGED_ATTENTION, reals=[self.spec.scale])
        return _attend(settings, query_latent, latent_cache, latent_cache, batch, query_rope, rope_cache)


class VisionAttention(contracts.VisionAttention):
    def __call__(self, query: Tensor, key: Tensor, value: Tensor, lengths: Sequence[int]) -> Tensor:
        starts = torch.tensor(list(accumulate(lengths, initial=0)), dtype=torch.int32, device="cpu")
        output = query.new_empty(query.shape)
        launch.run(
            header(Kernel.VISION_ATTENTION, reals=[self.spec.scale]), query, output, starts, key, value
        )
        return output


KERNELS = (CacheWrite, LatentCacheWrite, PagedAttention, LatentAttention, VisionAttention)
