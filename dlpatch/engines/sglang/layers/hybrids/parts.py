"""What these families share: a token's last inputs, an indexer of pools, and a cache for another op."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from dlpatch.engines.sglang.layers.attention import current_batch
from dlpatch.engines.sglang.layers.caches import FULL, ModelCaches
from dlpatch.engines.sglang.layers.recurrent.backend import state_batch
from dlpatch.engines.sglang.layers.recurrent.convolutions import linear_convolution
from dlpatch.engines.shared.layers.attention import CacheRow
from dlpatch.engines.shared.layers.binder import Layer
from dlpatch.kernels import contracts
from dlpatch.kernels.batch import Batch

if TYPE_CHECKING:
    from sglang.srt.layers.radix_attention import RadixAttention

__all__ = ["History", "KeysAndValues", "PooledIndexer"]


class History:
    """Returns [tokens, count, channels]: each token's last inputs, the oldest first, and zeros before any."""

    def __init__(self, caches: ModelCaches, layer: Layer, channels: int, count: int) -> None:
        self._count, self._convolve = count, linear_convolution(layer, count * channels, count)
        self._state = caches.new_state(self._convolve.rows)
        # Each copy of the input has taps that pick one token.
        taps = torch.eye(count, dtype=layer.dtype).repeat_interleave(channels, 0)
        self._taps = taps.to(layer.context.device.torch_device)

    def __call__(self, x: Tensor) -> Tensor:
        copies = torch.cat([x] * self._count, -1)
        past = self._convolve(copies, self._taps, None, self._state.tensors[0], state_batch())
        return past.view(len(past), self._count, -1)


class PooledIndexer:
    """Chooses whole pools of positions. A token's key stands for the pool that would end with it."""

    def __init__(self, caches: ModelCaches, layer: Layer, spec: contracts.PooledIndexSpec) -> None:
        stored = contracts.IndexCacheSpec(dtype=spec.dtype, head_dim=spec.head_dim)
        self._write = layer.context.build(contracts.IndexCacheWrite, stored)
        self._choose = layer.context.build(contracts.PooledTopK, spec)
        self._cache = caches.new_cache([CacheRow(1, spec.head_dim, spec.dtype)])

    def __call__(self, query: Tensor, key: Tensor, weights: Tensor) -> Tensor:
        (keys,), batch = self._cache.tensors, current_batch()
        self._write(key, keys, batch)
        return self._choose(query, weights, keys, batch)


class KeysAndValues:
    """Takes over the cache of an attention layer whose op is not the ordinary one."""

    def __init__(
        self, caches: ModelCaches, layer: Layer, attention: RadixAttention, group: int = FULL
    ) -> None:
        heads, size = attention.tp_k_head_num, attention.qk_head_dim
        #: The fields of that op's spec.
        self.sizes: dict[str, Any] = {"dtype": layer.dtype, "kv_heads": heads, "head_dim": size}
        self._write = layer.context.build(contracts.CacheWrite, contracts.CacheSpec(**self.sizes))
        self.sizes |= {"heads": attention.tp_q_head_num, "scale": attention.scaling}
        self._cache = caches.new_cache([CacheRow(heads, size, layer.dtype)] * 2, group)
        self._shape = -1, heads, size
        vars(attention)["dlpatch_has_own_op"] = True

    def write(self, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Batch]:
        """Stores the step. Returns the two caches, and the batch that addresses them."""
        (keys, values), batch = self._cache.tensors, current_batch().group(self._cache.group)
        self._write(key.view(self._shape), value.view(self._shape), keys, values, batch)
        return keys, values, batch
