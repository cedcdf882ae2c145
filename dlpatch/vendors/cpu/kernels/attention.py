"""Cache writes and attention."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate

import torch
from torch import Tensor

from dlpatch.kernels import contracts
from dlpatch.kernels.graph import refuse_capture
from dlpatch.vendors.cpu.kernels.shapes import as_head_rows
from dlpatch.vendors.cpu.launch import Kernel

__all__ = ["KERNELS", "for_each_token", "pages"]

_CACHE_WRITE = Kernel("cache_write")
_INT8_CACHE_WRITE = Kernel("int8_cache_write")
_INT8_LATENT_CACHE_WRITE = Kernel("int8_latent_cache_write")


class CacheWrite(contracts.CacheWrite):
    def __call__(
        self, key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, batch: contracts.Batch
    ) -> None:
        _CACHE_WRITE.run(
            key=key, value=value, key_cache=key_cache, value_cache=value_cache, slots=batch.slots
        )


class LatentCacheWrite(contracts.LatentCacheWrite):
    def __call__(
        self, latent: Tensor, rope: Tensor, latent_cache: Tensor, rope_cache: Tensor, batch: contracts.Batch
    ) -> None:
        key, value = as_head_rows(latent), as_head_rows(rope)
        _CACHE_WRITE.run(
            key=key, value=value, key_cache=latent_cache, value_cache=rope_cache, slots=batch.slots
        )


def pages(batch: contracts.Batch) -> dict[str, Tensor]:
    """Returns the operands by which a kernel finds each token's sequence in a cache."""
    return {
        "query_starts": batch.device_query_starts,
        "block_table": batch.block_table,
        "kv_lens": batch.device_kv_lens,
    }


def _branches(rows: contracts.Batch) -> dict[str, Tensor]:
    """Returns the same for a decode with trees, in which each row is a sequence without its hidden keys."""
    if "branches" not in rows.memo:
        assert rows.tree_mask is not None
        left = rows.device_kv_lens - rows.tree_mask.sum(1, dtype=torch.int32)
        mask = rows.tree_mask.contiguous().view(torch.uint8)
        rows.memo["branches"] = pages(rows) | {"kv_lens": left, "tree_mask": mask}
    return dict(rows.memo["branches"])


def for_each_token(sinks: Tensor, query: Tensor) -> Tensor:
    return sinks.expand(len(query), *sinks.shape)


def _attend(kernel: Kernel, query: Tensor, batch: contracts.Batch, **operands: Tensor | None) -> Tensor:
    output = query.new_empty(query.shape)
    places = pages(batch) if batch.tree_mask is None else _branches(batch.by_token())
    kernel.run(query=query, output=output, **places, **operands)
    return output


def _paged_kernel(op: str, spec: contracts.AttentionSpec) -> Kernel:
    return Kernel(op, sliding_window=spec.sliding_window or 0, scale=spec.scale, soft_cap=spec.soft_cap or 0)


class PagedAttention(contracts.PagedAttention):
    obeys_tree_mask = True

    @cached_property
    def _kernel(self) -> Kernel:
        return _paged_kernel(self.name, self.spec)

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_cache: Tensor,
        value_cache: Tensor,
        batch: contracts.Batch,
    ) -> Tensor:
        return _attend(self._kernel, query, batch, key_cache=key_cache, value_cache=value_cache)


class ChunkedAttention(contracts.ChunkedAttention):
    obeys_tree_mask = True

    @cached_property
    def _kernel(self) -> Kernel:
        return Kernel(
            "paged_attention", chunked=True, sliding_window=self.spec.chunk_size, scale=self.spec.scale
        )

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_cache: Tensor,
        value_cache: Tensor,
        batch: contracts.Batch,
    ) -> Tensor:
        return _attend(self._kernel, query, batch, key_cache=key_cache, value_cache=value_cache)


class SinkAttention(contracts.SinkAttention):
    obeys_tree_mask = True

    @cached_property
    def _kernel(self) -> Kernel:
        return _paged_kernel("paged_attention", self.spec)

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_cache: Tensor,
        value_cache: Tensor,
        sinks: Tensor,
        batch: contracts.Batch,
    ) -> Tensor:
        sinks = for_each_token(sinks, query)
        return _attend(self._kernel, query, batch, key_cache=key_cache, value_cache=value_cache, sinks=sinks)


class RelativeAttention(contracts.RelativeAttention):
    @cached_property
    def _kernel(self) -> Kernel:
        return Kernel("paged_attention", sliding_window=self.spec.sliding_window or 0, scale=self.spec.scale)

    def __call__(
        self,
        query: Tensor,
        key_cache: Tensor,
        value_cache: Tensor,
        relative: Tensor,
        table: Tensor,
        sinks: Tensor | None,
        batch: contracts.Batch,
    ) -> Tensor:
        caches = {"key_cache": key_cache, "value_cache": value_cache}
        return _attend(self._kernel, query, batch, relative=relative, table=table, sinks=sinks, **caches)


class AlibiAttention(contracts.AlibiAttention):
    obeys_tree_mask = True

    @cached_property
    def _kernel(self) -> Kernel:
        return _paged_kernel("paged_attention", self.spec)

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_cache: Tensor,
        value_cache: Tensor,
        slopes: Tensor,
        batch: contracts.Batch,
    ) -> Tensor:
        return _attend(
            self._kernel, query, batch, key_cache=key_cache, value_cache=value_cache, slopes=slopes
        )


class SpanAttention(contracts.SpanAttention):
    @cached_property
    def _kernel(self) -> Kernel:
        return _paged_kernel("paged_attention", self.spec)

    def __call__(
        self,
        query: Tensor,
        key_cache: Tensor,
        value_cache: Tensor,
        firsts: Sequence[int],
        stops: Sequence[int],
        batch: contracts.Batch,
    ) -> Tensor:
        refuse_capture("attention over spans takes them from the host")
        spans = {"firsts": batch.stage(firsts), "stops": batch.stage(stops)}
        return _attend(self._kernel, query, batch, key_cache=key_cache, value_cache=value_cache, **spans)


class CrossAttention(contracts.CrossAttention):
    """Each token decodes as a sequence of its own, whose keys are all those of its row."""

    @cached_property
    def _kernel(self) -> Kernel:
        return _paged_kernel("paged_attention", self.spec)

    def __call__(
        self, query: Tensor, key_cache: Tensor, value_cache: Tensor, batch: contracts.Batch
    ) -> Tensor:
        if len(query) != len(batch):
            rows = batch.device_rows
            by_token = {"block_table": batch.block_table[rows], "device_kv_lens": batch.device_kv_lens[rows]}
            batch = batch.derived(query_lens=[1] * len(rows), **by_token)
        return _attend(self._kernel, query, batch, key_cache=key_cache, value_cache=value_cache)


class LatentAttention(contracts.LatentAttention):
    obeys_tree_mask = True

    @cached_property
    def _kernel(self) -> Kernel:
        return Kernel("paged_attention", scale=self.spec.scale)

    def __call__(
        self,
        query_latent: Tensor,
        query_rope: Tensor,
        latent_cache: Tensor,
        rope_cache: Tensor,
        batch: contracts.Batch,
    ) -> Tensor:
        caches = {"key_cache": latent_cache, "value_cache": latent_cache, "rope_cache": rope_cache}
        return _attend(self._kernel, query_latent, batch, query_rope=query_rope, **caches)


class VisionAttention(contracts.VisionAttention):
    def __call__(self, query: Tensor, key: Tensor, value: Tensor, lengths: Sequence[int]) -> Tensor:
        starts = torch.tensor(list(accumulate(lengths, initial=0)), dtype=torch.int32, device="cpu")
        output = query.new_empty(query.shape)
        kernel = Kernel("vision_attention", scale=self.spec.scale)
        kernel.run(query=query, output=output, starts=starts, key=key, value=value)
        return output


class Int8CacheWrite(contracts.Int8CacheWrite):
    def __call__(
        self,
        key: Tensor,
        value: Tensor,
        key_cache: Tensor,
        value_cache: Tensor,
        steps: contracts.Packed,
        batch: contracts.Batch,
    ) -> None:
        caches = {"key_cache": key_cache, "value_cache": value_cache, "scales": steps[0], "offsets": steps[1]}
        _INT8_CACHE_WRITE.run(key=key, value=value, slots=batch.slots, **caches)


class Int8LatentCacheWrite(contracts.Int8LatentCacheWrite):
    def __call__(
        self,
        latent: Tensor,
        rope: Tensor,
        latent_cache: Tensor,
        rope_cache: Tensor,
        scale: Tensor,
        batch: contracts.Batch,
    ) -> None:
        caches = {"latent_cache": latent_cache, "rope_cache": rope_cache, "latent_scale": scale}
        latent, rope = as_head_rows(latent), as_head_rows(rope)
        _INT8_LATENT_CACHE_WRITE.run(latent=latent, rope=rope, slots=batch.slots, **caches)


class Int8PagedAttention(contracts.Int8PagedAttention):
    obeys_tree_mask = True

    @cached_property
    def _kernel(self) -> Kernel:
        return _paged_kernel(self.name, self.spec)

    def __call__(
        self,
        query: Tensor,
        key_cache: Tensor,
        value_cache: Tensor,
        steps: contracts.Packed,
        batch: contracts.Batch,
    ) -> Tensor:
        caches = {"key_cache": key_cache, "value_cache": value_cache}
        return _attend(self._kernel, query, batch, scales=steps[0], offsets=steps[1], **caches)


class Int8LatentAttention(contracts.Int8LatentAttention):
    obeys_tree_mask = True

    @cached_property
    def _kernel(self) -> Kernel:
        return Kernel(self.name, scale=self.spec.scale)

    def __call__(
        self,
        query_latent: Tensor,
        query_rope: Tensor,
        latent_cache: Tensor,
        rope_cache: Tensor,
        scale: Tensor,
        batch: contracts.Batch,
    ) -> Tensor:
        caches = {"latent_cache": latent_cache, "rope_cache": rope_cache, "latent_scale": scale}
        return _attend(self._kernel, query_latent, batch, query_rope=query_rope, **caches)


KERNELS = (
    CacheWrite,
    LatentCacheWrite,
    PagedAttention,
    ChunkedAttention,
    SinkAttention,
    RelativeAttention,
    AlibiAttention,
    SpanAttention,
    CrossAttention,
    LatentAttention,
    VisionAttention,
    Int8CacheWrite,
    Int8LatentCacheWrite,
    Int8PagedAttention,
    Int8LatentAttention,
)
