"""A cache that an option rounds to few bits. Attention reads a copy in the model's dtype.

All layers share that copy, so it takes the memory of one unrounded layer. Every attention op works over it.
"""

from __future__ import annotations

from weakref import WeakValueDictionary

import torch
from torch import Tensor

from dlpatch.engines.shared.context import Context
from dlpatch.engines.shared.layers.attention import CacheRow, allocate
from dlpatch.kernels import state
from dlpatch.kernels.batch import Batch
from dlpatch.kernels.ops.rounded.cache import EncodeRows, ExpandCache, RoundedSpec
from dlpatch.kernels.ops.sparse.int8 import ByteCacheWrite, RowSpec

__all__ = ["RoundedCache"]

# The rounded caches hold the copies, so that both are freed together.
_copies: WeakValueDictionary[object, Tensor] = WeakValueDictionary()


class RoundedCache:
    """One of a layer's two caches. `number` tells them apart, because attention reads both copies at once."""

    def __init__(self, context: Context, spec: RoundedSpec, number: int) -> None:
        self.row = CacheRow(1, spec.token_bytes, torch.int8)
        self._context, self._number = context, number
        self._plain_row = CacheRow(spec.heads, spec.size, spec.dtype)
        self._encode, self._expand = context.build(EncodeRows, spec), context.build(ExpandCache, spec)
        self._write = context.build(ByteCacheWrite, RowSpec(dtype=spec.dtype, size=spec.token_bytes))

    def __call__(self, x: Tensor, cache: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """Stores x [tokens, heads, size]. Returns it as the cache holds it, and the copy to attend over.

        The copy is valid until the next layer's call. Pass the same `cache` object each time.
        """
        self.write(x, cache, batch)
        plain = self.expanded(cache, batch)
        return state.read_slots(plain, batch.slots, self._context.limits.cache_layout), plain

    def write(self, x: Tensor, cache: Tensor, batch: Batch) -> None:
        self._write(self._encode(x), cache, batch)

    def expanded(self, cache: Tensor, batch: Batch) -> Tensor:
        if "dlpatch_copy" not in vars(cache):
            key = self._number, self._plain_row, cache.shape[:2]
            if (found := _copies.get(key)) is None:
                (found,) = allocate([self._plain_row], cache.shape[0], cache.shape[1], self._context)
            vars(cache)["dlpatch_copy"] = _copies[key] = found
        plain: Tensor = vars(cache)["dlpatch_copy"]
        self._expand(cache, plain, batch)
        return plain
