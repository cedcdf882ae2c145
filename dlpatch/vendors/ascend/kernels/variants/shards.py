"""Decode attention over one rank's shard of the cache, by the fused op's `softmax_lse_flag`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from dlpatch.kernels.batch import Batch
from dlpatch.kernels.limits import Limits
from dlpatch.kernels.ops.shards.attention import (
    ShardAttention,
    ShardAttentionSpec,
    ShardLatentAttention,
    ShardLatentAttentionSpec,
    no_tokens,
)
from dlpatch.kernels.ops.shards.layout import ShardSpec
from dlpatch.vendors.ascend.graph import lengths_become
from dlpatch.vendors.ascend.kernels.attention import (
    FusedLatentAttention,
    FusedPagedAttention,
    fused_attention,
)
from dlpatch.vendors.ascend.kernels.attention_steps import beyond_limits, equal_runs, joined
from dlpatch.vendors.ascend.kernels.support import attention_bounds, release

__all__ = ["FusedShardAttention", "FusedShardLatentAttention"]


def _at_least_one(spec: ShardSpec, kv_lens: Sequence[int]) -> list[int]:
    return [max(length, 1) for length in spec.held(kv_lens)]


def _attend(
    spec: ShardSpec, batch: Batch, shape: torch.Size, call: Callable[..., Tensor]
) -> tuple[Tensor, Tensor]:
    """Runs `call` on a few rows at a time.

    The op marks a row without keys by +inf, not by -inf. So such a row gets one key, and is cleared here.
    """
    results: list[Tensor] = []
    logs: list[Tensor] = []
    with lengths_become(partial(_at_least_one, spec)):
        for rows, _ in equal_runs(batch.query_lens, attention_bounds().max_sequences):
            kv_lens = _at_least_one(spec, batch.kv_lens[rows])
            results.append(call(rows, kv_lens=kv_lens, table=batch.block_table[rows], logs=logs))
    own = spec.own_part(batch)
    output, log_sums = joined(results).view(shape), joined(logs).view(shape[:2])
    if not batch.static and all(own.kv_lens):
        return output, log_sums
    is_empty = own.device_kv_lens[:, None] == 0
    return output.masked_fill(is_empty[..., None], 0), log_sums.masked_fill(is_empty, -torch.inf)


class FusedShardAttention(ShardAttention):
    def __init__(self, spec: ShardAttentionSpec, limits: Limits) -> None:
        super().__init__(spec, limits)
        self._plain = FusedPagedAttention(spec, limits)

    @classmethod
    def unsupported(cls, spec: ShardAttentionSpec) -> str | None:
        return FusedPagedAttention.unsupported(spec)

    def __call__(
        self, query: Tensor, key_cache: Tensor, value_cache: Tensor, batch: Batch
    ) -> tuple[Tensor, Tensor]:
        if not batch:
            return no_tokens(query)
        spec, own = self.spec, self.spec.own_part(batch)
        if reason := beyond_limits(own, key_cache):
            self.fall_back(reason)
            return super().__call__(query, key_cache, value_cache, batch)
        caches, is_packed = (
            (key_cache.flatten(2), value_cache.flatten(2)),
            self._plain.is_packed(own, key_cache, None),
        )
        attend = partial(fused_attention, heads=(spec.heads, spec.kv_heads), scale=spec.scale)

        def call(rows: slice, **step: Any) -> Tensor:
            if not is_packed:
                return attend(query[rows].flatten(1)[:, None], *caches, layout="BSH", **step)
            ends = list(range(1, rows.stop - rows.start + 1))
            return attend(query[rows], *caches, layout="TND", query_ends=ends, **step)

        return _attend(spec, batch, query.shape, call)


class FusedShardLatentAttention(ShardLatentAttention):
    """It calls the op in BNSD, the layout in which a latent's log-sum-exp is known to be used on cards."""

    @classmethod
    def unsupported(cls, spec: ShardLatentAttentionSpec) -> str | None:
        too_old = "CANN gives a latent's log-sum-exp only from 8.5 on" if release() < (8, 5) else None
        return FusedLatentAttention.unsupported(spec) or too_old

    def __call__(
        self, query_latent: Tensor, query_rope: Tensor, latent_cache: Tensor, rope_cache: Tensor, batch: Batch
    ) -> tuple[Tensor, Tensor]:
        if not batch:
            return no_tokens(query_latent)
        spec, latents = self.spec, latent_cache.flatten(2)
        if reason := beyond_limits(spec.own_part(batch), latent_cache):
            self.fall_back(reason)
            return super().__call__(query_latent, query_rope, latent_cache, rope_cache, batch)
        attend = partial(fused_attention, layout="BNSD", heads=(spec.heads, 1), scale=spec.scale)

        def call(rows: slice, **step: Any) -> Tensor:
            ropes = query_rope[rows, :, None].contiguous(), rope_cache.flatten(2)
            return attend(query_latent[rows, :, None], latents, latents, ropes=ropes, **step)

        return _attend(spec, batch, query_latent.shape, call)
