"""The attention ops, each as a form of the one kernel."""

from __future__ import annotations

from functools import cached_property
from typing import Any

from torch import Tensor

from dlpatch.kernels import contracts
from dlpatch.kernels.batch import Batch
from dlpatch.kernels.op import Op, Packed
from dlpatch.kernels.portable.attention.launch import Attention
from dlpatch.kernels.portable.base import Portable

__all__ = ["KERNELS"]

_WIDEST_HEAD = 512


class _Attention(Portable):
    @classmethod
    def too_large(cls, spec: Any) -> str | None:
        width = spec.latent_dim if isinstance(spec, contracts.LatentAttentionSpec) else spec.head_dim
        return f"the Triton kernel takes heads of at most {_WIDEST_HEAD}" if width > _WIDEST_HEAD else None

    @cached_property
    def _attend(self) -> Attention:
        spec = self.spec
        common = self.limits, spec.dtype.itemsize, spec.heads
        if isinstance(spec, contracts.LatentAttentionSpec):
            return Attention(*common, 1, spec.latent_dim, spec.scale, spec.rope_dim, keys_are_values=True)
        sizes = *common, spec.kv_heads, spec.head_dim, spec.scale
        if isinstance(spec, contracts.ChunkedAttentionSpec):
            return Attention(*sizes, window=spec.chunk_size, is_chunked=True)
        if isinstance(spec, contracts.AttentionSpec):
            return Attention(*sizes, window=spec.sliding_window, cap=spec.soft_cap)
        return Attention(*sizes)

    def _falls_back(self) -> bool:
        if not self._attend.fits:
            self.fall_back(
                f"no tile of the Triton kernel fits into {self.limits.shared_memory} bytes of shared memory"
            )
        return not self._attend.fits


class PagedAttention(_Attention, contracts.PagedAttention):
    obeys_tree_mask = True

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, batch: Batch
    ) -> Tensor:
        if self._falls_back():
            return super().__call__(query, key, value, key_cache, value_cache, batch)
        return self._attend(query, key_cache, value_cache, batch)


class ChunkedAttention(_Attention, contracts.ChunkedAttention):
    obeys_tree_mask = True

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, batch: Batch
    ) -> Tensor:
        if self._falls_back():
            return super().__call__(query, key, value, key_cache, value_cache, batch)
        return self._attend(query, key_cache, value_cache, batch)


class SinkAttention(_Attention, contracts.SinkAttention):
    obeys_tree_mask = True

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor,
        sinks: Tensor, batch: Batch,
    ) -> Tensor:  # fmt: skip
        if self._falls_back():
            return super().__call__(query, key, value, key_cache, value_cache, sinks, batch)
        return self._attend(query, key_cache, value_cache, batch, sinks=sinks)


class AlibiAttention(_Attention, contracts.AlibiAttention):
    obeys_tree_mask = True

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor,
        slopes: Tensor, batch: Batch,
    ) -> Tensor:  # fmt: skip
        if self._falls_back():
            return super().__call__(query, key, value, key_cache, value_cache, slopes, batch)
        return self._attend(query, key_cache, value_cache, batch, slopes=slopes)


class Int8PagedAttention(_Attention, contracts.Int8PagedAttention):
    obeys_tree_mask = True

    def __call__(
        self, query: Tensor, key_cache: Tensor, value_cache: Tensor, steps: Packed, batch: Batch
    ) -> Tensor:
        if self._falls_back():
            return super().__call__(query, key_cache, value_cache, steps, batch)
        return self._attend(query, key_cache, value_cache, batch, steps=steps)


class LatentAttention(_Attention, contracts.LatentAttention):
    obeys_tree_mask = True

    def __call__(
        self, query_latent: Tensor, query_rope: Tensor, latent_cache: Tensor, rope_cache: Tensor, batch: Batch
    ) -> Tensor:
        if self._falls_back():
            return super().__call__(query_latent, query_rope, latent_cache, rope_cache, batch)
        return self._attend(query_latent, latent_cache, None, batch, rope=(query_rope, rope_cache))


class SparseAttention(_Attention, contracts.SparseAttention):
    def __call__(
        self, query: Tensor, key_cache: Tensor, value_cache: Tensor, indices: Tensor, batch: Batch
    ) -> Tensor:
        if self._falls_back():
            return super().__call__(query, key_cache, value_cache, indices, batch)
        return self._attend(query, key_cache, value_cache, batch, chosen=indices)


class SparseLatentAttention(_Attention, contracts.SparseLatentAttention):
    def __call__(
        self, query_latent: Tensor, query_rope: Tensor, latent_cache: Tensor, rope_cache: Tensor,
        indices: Tensor, batch: Batch,
    ) -> Tensor:  # fmt: skip
        if self._falls_back():
            return super().__call__(query_latent, query_rope, latent_cache, rope_cache, indices, batch)
        rope = query_rope, rope_cache
        return self._attend(query_latent, latent_cache, None, batch, rope=rope, chosen=indices)


class SparseSinkAttention(_Attention, contracts.SparseSinkAttention):
    def __call__(
        self, query_latent: Tensor, query_rope: Tensor, latent_cache: Tensor, rope_cache: Tensor,
        indices: Tensor, sinks: Tensor, batch: Batch,
    ) -> Tensor:  # fmt: skip
        if self._falls_back():
            return super().__call__(query_latent, query_rope, latent_cache, rope_cache, indices, sinks, batch)
        rope = query_rope, rope_cache
        return self._attend(query_latent, latent_cache, None, batch, rope=rope, chosen=indices, sinks=sinks)


KERNELS: tuple[type[Op[Any]], ...] = (
    *(PagedAttention, ChunkedAttention, SinkAttention, AlibiAttention, Int8PagedAttention, LatentAttention),
    *(SparseAttention, SparseLatentAttention, SparseSinkAttention),
)
