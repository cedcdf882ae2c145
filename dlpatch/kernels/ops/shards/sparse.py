"""Decode attention over those of an indexer's positions that one rank holds."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from dlpatch.kernels import state
from dlpatch.kernels.batch import Batch
from dlpatch.kernels.inputs import Inputs
from dlpatch.kernels.op import Cases, Op
from dlpatch.kernels.ops.attention import level
from dlpatch.kernels.ops.shards.attention import (
    attend_to_shard,
    latent_shard_arguments,
    shard_steps,
    shard_trial_step,
)
from dlpatch.kernels.ops.shards.layout import ShardSpec
from dlpatch.kernels.ops.sparse.attention import SparseLatentAttentionSpec, example_indices
from dlpatch.kernels.ops.sparse.int8 import latent_tile, packed_latent, packed_widths

__all__ = ["ShardInt8SparseAttention", "ShardSparseAttention", "ShardSparseAttentionSpec"]


@dataclass(frozen=True, kw_only=True)
class ShardSparseAttentionSpec(ShardSpec, SparseLatentAttentionSpec):
    pass


class ShardSparseAttention(Op[ShardSparseAttentionSpec]):
    """Computes `ShardLatentAttention` over those positions in indices [tokens, top_k] that this rank holds.

    The indices are positions in the whole sequence, as `IndexTopK` gives.
    """

    name = "shard_sparse_attention"
    caches = ("latent_cache", "rope_cache")
    state_kind = state.PagedCache()

    def __call__(
        self,
        query_latent: Tensor,
        query_rope: Tensor,
        latent_cache: Tensor,
        rope_cache: Tensor,
        indices: Tensor,
        batch: Batch,
    ) -> tuple[Tensor, Tensor]:
        positions = self.spec.own_positions(indices)
        return attend_to_shard(self, [query_latent, query_rope], [latent_cache, rope_cache], positions, batch)

    @classmethod
    def cases(cls, make: Inputs) -> Cases:
        for spec, batch, block_size, label in shard_steps(make, _sparse_specs(make)):
            indices = example_indices(make, batch, spec.top_k)
            yield spec, latent_shard_arguments(make, spec, batch, block_size, indices=indices), label

    @classmethod
    def trial(cls, make: Inputs, spec: ShardSparseAttentionSpec) -> Cases:
        batch, block_size = shard_trial_step(make, spec)
        indices = example_indices(make, batch, spec.top_k)
        arguments = latent_shard_arguments(make, spec, batch, block_size, indices=indices)
        level(spec, arguments["query_latent"], arguments["query_rope"])
        yield spec, arguments, "decode"


class ShardInt8SparseAttention(Op[ShardSparseAttentionSpec]):
    """Computes `ShardSparseAttention` over the cache of `Int8SparseLatentAttention`."""

    name = "shard_int8_sparse_attention"
    caches = ("cache",)
    state_kind = state.PagedCache()

    def __call__(
        self, query_latent: Tensor, query_rope: Tensor, cache: Tensor, indices: Tensor, batch: Batch
    ) -> tuple[Tensor, Tensor]:
        positions = self.spec.own_positions(indices)
        return attend_to_shard(self, [query_latent, query_rope], [cache], positions, batch, self._unpacked)

    def _unpacked(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        parts = rows.split_with_sizes(packed_widths(self.spec), -1)
        rope, scales = (part.clone(memory_format=torch.contiguous_format) for part in parts[1:])
        tiles = parts[0].float().unflatten(-1, (-1, latent_tile(self.spec)))
        return (tiles * scales.view(torch.float32)[..., None]).flatten(-2), rope.view(self.spec.dtype)

    @classmethod
    def cases(cls, make: Inputs) -> Cases:
        for spec, batch, block_size, label in shard_steps(make, _sparse_specs(make)):
            yield spec, cls._arguments(make, spec, batch, block_size), label

    @classmethod
    def trial(cls, make: Inputs, spec: ShardSparseAttentionSpec) -> Cases:
        yield spec, cls._arguments(make, spec, *shard_trial_step(make, spec)), "decode"

    @staticmethod
    def _arguments(
        make: Inputs, spec: ShardSparseAttentionSpec, batch: Batch, block_size: int
    ) -> dict[str, Any]:
        query, tokens = (
            make.normal(len(batch), spec.heads, spec.latent_dim + spec.rope_dim),
            sum(batch.kv_lens),
        )
        level(spec, query)
        scales = make.normal(tokens, spec.latent_dim // latent_tile(spec), scale=0.3, dtype=torch.float32)
        values = make.integers(-127, 127, tokens, spec.latent_dim, dtype=torch.int8)
        rows = packed_latent(values, scales.exp() / 64, make.normal(tokens, spec.rope_dim))
        return {
            "query_latent": query[..., : spec.latent_dim],
            "query_rope": query[..., spec.latent_dim :],
            "cache": make.holding(batch, block_size, rows[:, None], make.limits.cache_layout),
            "indices": example_indices(make, batch, spec.top_k),
            "batch": batch,
        }


def _sparse_specs(make: Inputs) -> list[ShardSparseAttentionSpec]:
    plain = ShardSparseAttentionSpec(
        dtype=make.dtype, heads=4, latent_dim=512, rope_dim=64, scale=0.07, top_k=32, ranks=2, rank=1
    )
    return [plain, replace(plain, latent_dim=32, rope_dim=16, top_k=5, ranks=4, rank=2, interleave=8)]
