"""Attention layers whose cache is int8, by the scales that the checkpoint has for them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping

import torch
from torch import Tensor

from dlpatch.checkpoints.cache import LayerScales
from dlpatch.engines.shared.context import Context
from dlpatch.engines.shared.layers.attention import CachedAttention, CachedLatentAttention, CacheRow
from dlpatch.env import logger
from dlpatch.kernels import contracts
from dlpatch.kernels.batch import Batch

__all__ = ["give_scales", "latent_attention_for", "paged_attention_for", "scales_of"]


def give_scales(
    scales: Mapping[int, LayerScales], layers: Iterable[tuple[int, object]], rank: int, ranks: int
) -> None:
    """Leaves its scales with each attention layer that has some. A layer comes with its number in the model.

    `ranks` is the number of devices that share out the heads.
    """
    numbered = list(layers)
    for number, layer in numbered:
        if number in scales:
            vars(layer)["dlpatch_scales"] = scales[number].on_rank(rank, ranks)
    if scales and numbered and rank == 0:
        numbers = {number for number, _ in numbered}
        count = len(numbers & scales.keys())
        logger.info("The KV cache is int8 in %d of %d layers, as the checkpoint says.", count, len(numbers))


def scales_of(layer: object) -> LayerScales | None:
    return vars(layer).get("dlpatch_scales")


class _Int8Attention(CachedAttention):
    def __init__(self, context: Context, spec: contracts.AttentionSpec, steps: Iterable[Tensor]) -> None:
        stored = contracts.CacheSpec(dtype=spec.dtype, kv_heads=spec.kv_heads, head_dim=spec.head_dim)
        self.rows = (CacheRow(spec.kv_heads, spec.head_dim, torch.int8),) * 2
        self._rounded_write = context.build(contracts.Int8CacheWrite, stored)
        self._read = context.build(contracts.Int8PagedAttention, spec)
        placed = [x.to(context.device.torch_device) for x in steps]
        self._write_steps, self._read_steps = (
            op.prepare(*placed) for op in (self._rounded_write, self._read)
        )

    def write(self, key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, batch: Batch) -> None:
        self._rounded_write(key, value, key_cache, value_cache, self._write_steps, batch)

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, batch: Batch
    ) -> Tensor:
        return self.shared(query, key_cache, value_cache, batch)

    def shared(self, query: Tensor, key_cache: Tensor, value_cache: Tensor, batch: Batch) -> Tensor:
        return self._read(query, key_cache, value_cache, self._read_steps, batch)


class _Int8LatentAttention(CachedLatentAttention):
    def __init__(self, context: Context, spec: contracts.LatentAttentionSpec, scale: Tensor) -> None:
        self.sizes = [spec.latent_dim, spec.rope_dim]
        self.rows = CacheRow(1, spec.latent_dim, torch.int8), CacheRow(1, spec.rope_dim, spec.dtype)
        stored = contracts.LatentCacheSpec(
            dtype=spec.dtype, latent_dim=spec.latent_dim, rope_dim=spec.rope_dim
        )
        self._rounded_write = context.build(contracts.Int8LatentCacheWrite, stored)
        self._read = context.build(contracts.Int8LatentAttention, spec)
        self._scale = scale.to(context.device.torch_device)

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
        self._rounded_write(latent, rope, latent_cache, rope_cache, self._scale, batch)
        return self._read(query_latent, query_rope, latent_cache, rope_cache, self._scale, batch)


def paged_attention_for(
    context: Context,
    spec: contracts.AttentionSpec | contracts.ChunkedAttentionSpec,
    scales: LayerScales | None,
    kind: Callable[..., CachedAttention] = CachedAttention,
    sizes: tuple[int, int] | None = None,
    by_head: Tensor | None = None,
) -> CachedAttention:
    """Returns a `kind`, or its like over an int8 cache. `sizes` are a key's and a value's before padding.

    `by_head` has the sinks or the slopes, for a kind that takes them.
    """
    if scales is None:
        return kind(context, spec) if by_head is None else kind(context, spec, by_head)
    if by_head is not None:
        scales.refuse("attention with sinks or ALiBi")
    if not isinstance(spec, contracts.AttentionSpec):
        scales.refuse("attention in chunks")
    if kind is not CachedAttention:
        scales.refuse("attention that is not causal")
    return _Int8Attention(context, spec, scales.by_channel(spec.kv_heads, *sizes or [spec.head_dim] * 2))


def latent_attention_for(
    context: Context, spec: contracts.LatentAttentionSpec, scales: LayerScales | None
) -> CachedLatentAttention:
    if scales is None:
        return CachedLatentAttention(context, spec)
    return _Int8LatentAttention(context, spec, scales.of_latent())
