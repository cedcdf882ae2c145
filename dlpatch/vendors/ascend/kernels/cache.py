"""Cache writes.

npu_scatter_pa_kv_cache would write both caches at once, but only after a copy that makes the values
contiguous, so it saves no op.
"""

from __future__ import annotations

import torch_npu
from torch import Tensor

from dlpatch.kernels.batch import Batch
from dlpatch.kernels.ops.cache import CacheSpec, CacheWrite, LatentCacheSpec, LatentCacheWrite
from dlpatch.vendors.ascend.kernels.support import unsupported

__all__ = ["NpuCacheWrite", "NpuLatentCacheWrite"]


def _write(cache: Tensor, values: Tensor, batch: Batch) -> None:
    if len(values):
        rows = cache.view(-1, *values.shape[1:])
        torch_npu.npu_scatter_nd_update_(rows, batch.slots[:, None], values)


class NpuCacheWrite(CacheWrite):
    @classmethod
    def unsupported(cls, spec: CacheSpec) -> str | None:
        return unsupported(spec, "npu_scatter_nd_update_")

    def __call__(
        self, key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, batch: Batch
    ) -> None:
        _write(key_cache, key, batch)
        _write(value_cache, value, batch)


class NpuLatentCacheWrite(LatentCacheWrite):
    @classmethod
    def unsupported(cls, spec: LatentCacheSpec) -> str | None:
        return unsupported(spec, "npu_scatter_nd_update_")

    def __call__(
        self, latent: Tensor, rope: Tensor, latent_cache: Tensor, rope_cache: Tensor, batch: Batch
    ) -> None:
        _write(latent_cache, latent, batch)
        _write(rope_cache, rope, batch)
