"""Attention layers that write their step to the cache and then attend over it."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from dlpatch.engines.shared.context import Context
from dlpatch.kernels import contracts, state
from dlpatch.kernels.batch import Batch

__all__ = [
    "PROMPT_LENGTHS",
    "AlibiAttention",
    "CacheRow",
    "CachedAttention",
    "CachedLatentAttention",
    "PrefixAttention",
    "SinkAttention",
    "allocate",
    "token_bytes",
]

#: The key under which a prefill's `Batch.memo` has the length of each prompt, or 0 for a sequence past it.
PROMPT_LENGTHS = "prompt_lengths"


class CacheRow(NamedTuple):
    """What one token takes in one of a layer's two caches."""

    heads: int
    size: int
    dtype: torch.dtype


def token_bytes(rows: Iterable[CacheRow]) -> int:
    return sum(row.heads * row.size * row.dtype.itemsize for row in rows)


def allocate(rows: Iterable[CacheRow], blocks: int, block_size: int, context: Context) -> tuple[Tensor, ...]:
    """Returns a paged cache for each row."""
    # Kernels read only slots that were written, and torch.empty pages use no RAM until they are written.
    make, device = torch.empty if context.device.is_host else torch.zeros, context.device.torch_device
    return tuple(
        make(blocks, block_size, row.heads, row.size, dtype=row.dtype, device=device) for row in rows
    )


class CachedAttention:
    """The cache write and the paged attention of one layer."""

    rows: tuple[CacheRow, ...]
    _contract: ClassVar[type[contracts.Op[Any]]] = contracts.PagedAttention

    def __init__(
        self, context: Context, spec: contracts.AttentionSpec | contracts.ChunkedAttentionSpec
    ) -> None:
        stored = contracts.CacheSpec(dtype=spec.dtype, kv_heads=spec.kv_heads, head_dim=spec.head_dim)
        self.rows = (CacheRow(spec.kv_heads, spec.head_dim, spec.dtype),) * 2
        self._write, self._layout = context.build(contracts.CacheWrite, stored), context.limits.cache_layout
        is_chunked = isinstance(spec, contracts.ChunkedAttentionSpec)
        contract: Any = contracts.ChunkedAttention if is_chunked else self._contract
        self._attend: Callable[..., Tensor] = context.build(contract, spec)

    def write(self, key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, batch: Batch) -> None:
        self._write(key, value, key_cache, value_cache, batch)

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, batch: Batch
    ) -> Tensor:
        """Attends without writing. key and value must be what the cache holds for this step."""
        return self._attend(query, key, value, key_cache, value_cache, batch)

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, batch: Batch
    ) -> Tensor:
        self.write(key, value, key_cache, value_cache, batch)
        return self.attend(query, key, value, key_cache, value_cache, batch)

    def shared(self, query: Tensor, key_cache: Tensor, value_cache: Tensor, batch: Batch) -> Tensor:
        """Attends over the cache of another layer, which has written this step to it already."""
        # A kernel may take this step's keys and values from its arguments, so they are read back.
        key, value = (state.read_slots(x, batch.slots, self._layout) for x in (key_cache, value_cache))
        return self.attend(query, key, value, key_cache, value_cache, batch)


class _WithValuesByHead(CachedAttention):
    def __init__(self, context: Context, spec: contracts.AttentionSpec, by_head: Tensor) -> None:
        super().__init__(context, spec)
        self._by_head = by_head

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, batch: Batch
    ) -> Tensor:
        return self._attend(query, key, value, key_cache, value_cache, self._by_head, batch)


class SinkAttention(_WithValuesByHead):
    """Attention with sinks. Give it the model's own parameter, so that it sees reloaded weights."""

    _contract = contracts.SinkAttention


class AlibiAttention(_WithValuesByHead):
    """Attention with ALiBi, whose slopes are float32 and on the device."""

    _contract = contracts.AlibiAttention


class PrefixAttention(CachedAttention):
    """The attention of a prefix language model, in which a prompt's tokens also see those after them.

    The engine must prefill whole prompts, without chunks or a prefix cache.
    """

    def __init__(
        self, context: Context, spec: contracts.AttentionSpec | contracts.ChunkedAttentionSpec
    ) -> None:
        super().__init__(context, spec)
        self._repeats = spec.heads // spec.kv_heads
        unmasked = contracts.VisionAttentionSpec(
            dtype=spec.dtype, heads=spec.heads, scale=spec.scale, head_dim=spec.head_dim
        )
        self._attend_fully = context.build(contracts.VisionAttention, unmasked)

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, batch: Batch
    ) -> Tensor:
        output = super().__call__(query, key, value, key_cache, value_cache, batch)
        # After a preemption, the prefill also has a part of the answer, which stays causal.
        for index, length in enumerate(batch.memo.get(PROMPT_LENGTHS, ())):
            if length > 1:
                prompt = slice(batch.query_starts[index], batch.query_starts[index] + length)
                keys, values = (x[prompt].repeat_interleave(self._repeats, 1) for x in (key, value))
                output[prompt] = self._attend_fully(query[prompt], keys, values, [length])
        return output


class CachedLatentAttention:
    """The cache write and the attention of one MLA layer, whose up-projections are absorbed."""

    def __init__(self, context: Context, spec: contracts.LatentAttentionSpec) -> None:
        self.sizes = [spec.latent_dim, spec.rope_dim]
        self.rows = tuple(CacheRow(1, size, spec.dtype) for size in self.sizes)
        stored = contracts.LatentCacheSpec(
            dtype=spec.dtype, latent_dim=spec.latent_dim, rope_dim=spec.rope_dim
        )
        self._write = context.build(contracts.LatentCacheWrite, stored)
        self._attend = context.build(contracts.LatentAttention, spec)

    def __call__(
        self,
        query_latent: Tensor,
        query_rope: Tensor,
        latent: Tensor,
        rope: Tensor,
        latent_cache: Tensor,
        rope_cache: Tensor,
        batch: Batch,
    ) -> Tensor:
        self._write(latent, rope, latent_cache, rope_cache, batch)
        return self._attend(query_latent, query_rope, latent_cache, rope_cache, batch)

    def split_cache(self, joined: Tensor, block_size: int) -> list[Tensor]:
        """Views memory that an engine laid out for whole keys as two caches: all latents, then all rope keys.

        Whoever copies blocks must take them from these views.
        """
        slots = joined.numel() // sum(self.sizes)
        parts = joined.view(-1).split_with_sizes([slots * size for size in self.sizes])
        return [part.view(-1, block_size, 1, size) for part, size in zip(parts, self.sizes, strict=True)]

    def joined(self, query: Tensor, key: Tensor, caches: list[Tensor], batch: Batch) -> Tensor:
        """Attends with heads that hold the latent part and then the rope part. `key` has one head."""
        query_latent, query_rope = query.split_with_sizes(self.sizes, -1)
        latent, rope = key[:, 0].split_with_sizes(self.sizes, -1)
        return self(query_latent, query_rope, latent, rope, caches[0], caches[1], batch)
