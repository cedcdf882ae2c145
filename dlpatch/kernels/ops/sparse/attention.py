"""Latent attention over the positions that an indexer has chosen."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from dlpatch.kernels import state
from dlpatch.kernels.batch import Batch
from dlpatch.kernels.inputs import Inputs
from dlpatch.kernels.limits import CacheLayout
from dlpatch.kernels.op import Cases, Op
from dlpatch.kernels.ops.attention import LatentAttentionSpec, attend, level
from dlpatch.kernels.ops.cache import latent_arguments

__all__ = [
    "SparseLatentAttention",
    "SparseLatentAttentionSpec",
    "SparseSinkAttention",
    "example_indices",
    "read_chosen",
]

# The most keys that the reference gathers at once.
_KEYS_PER_CHUNK = 32768


@dataclass(frozen=True, kw_only=True)
class SparseLatentAttentionSpec(LatentAttentionSpec):
    top_k: int


def read_chosen(
    caches: Sequence[Tensor], indices: Tensor, batch: Batch, layout: CacheLayout
) -> Iterator[tuple[slice, list[Tensor]]]:
    """Yields a few tokens at a time, with what each cache holds at their indices."""
    step = max(1, _KEYS_PER_CHUNK // indices.shape[1])
    for first in range(0, len(indices), step):
        tokens = slice(first, first + step)
        table = batch.block_table[tokens if batch.is_decode else batch.device_rows[tokens]]
        # A filler reads the token's first position, because other slots may hold NaN.
        chosen = indices[tokens].long()
        positions = torch.where(chosen < 0, chosen[:, :1].clamp(min=0), chosen)
        yield tokens, [state.read(cache, table, positions, layout) for cache in caches]


def example_indices(make: Inputs, batch: Batch, width: int) -> Tensor:
    """Returns some of each token's own and earlier positions, as `IndexTopK` does."""
    chosen = [make.shuffled(1, position + 1)[:, :width] for position in batch.positions]
    rows = [functional.pad(row, (0, width - row.shape[1]), value=-1) for row in chosen]
    return torch.cat([torch.empty(0, width), *rows]).int()


def _attend(
    op: Op[SparseLatentAttentionSpec],
    query_latent: Tensor,
    query_rope: Tensor,
    latent_cache: Tensor,
    rope_cache: Tensor,
    indices: Tensor,
    sinks: Tensor | None,
    batch: Batch,
) -> Tensor:
    output, caches = query_latent.new_empty(query_latent.shape), (latent_cache, rope_cache)
    if not batch.static:
        indices = indices[:, : max(batch.kv_lens, default=1)]
    for tokens, (latent, rope) in read_chosen(caches, indices, batch, op.limits.cache_layout):
        query = torch.cat((query_latent[tokens], query_rope[tokens]), -1)[:, None]
        keys, mask = torch.cat((latent, rope), -1), indices[tokens, None] < 0
        output[tokens] = attend(query, keys, latent, mask, op.spec.scale, sinks=sinks)
    return output


class SparseLatentAttention(Op[SparseLatentAttentionSpec]):
    """Computes `LatentAttention` over the positions in indices [tokens, top_k], as `IndexTopK` gives.

    Its cost does not depend on the length of a sequence.
    """

    name = "sparse_latent_attention"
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
    ) -> Tensor:
        return _attend(self, query_latent, query_rope, latent_cache, rope_cache, indices, None, batch)

    @classmethod
    def cases(cls, make: Inputs) -> Cases:
        for variant, (latent, rope, top_k) in enumerate([(512, 64, 32), (32, 16, 5)]):
            spec = SparseLatentAttentionSpec(
                dtype=make.dtype, heads=2, latent_dim=latent, rope_dim=rope, scale=0.07, top_k=top_k
            )
            for batch, block_size, label in make.batches(variant):
                yield spec, cls._arguments(make, spec, batch, block_size), label

    @classmethod
    def trial(cls, make: Inputs, spec: SparseLatentAttentionSpec) -> Cases:
        for batch, block_size, label in make.trial_batches(spec.top_k):
            arguments = cls._arguments(make, spec, batch, block_size)
            level(spec, arguments["query_latent"], arguments["query_rope"])
            yield spec, arguments, label

    @staticmethod
    def _arguments(
        make: Inputs, spec: SparseLatentAttentionSpec, batch: Batch, block_size: int
    ) -> dict[str, Any]:
        dims = {"query_latent": spec.latent_dim, "query_rope": spec.rope_dim}
        arguments = latent_arguments(make, batch, block_size, dims, (spec.heads,))
        indices = example_indices(make, batch, spec.top_k)
        return {name: x for name, x in arguments.items() if name != "batch"} | {
            "indices": indices,
            "batch": batch,
        }


class SparseSinkAttention(Op[SparseLatentAttentionSpec]):
    """Computes `SparseLatentAttention` with sinks [heads], as `SinkAttention` has them."""

    name = "sparse_sink_attention"
    caches = ("latent_cache", "rope_cache")
    state_kind = state.PagedCache()

    def __call__(
        self,
        query_latent: Tensor,
        query_rope: Tensor,
        latent_cache: Tensor,
        rope_cache: Tensor,
        indices: Tensor,
        sinks: Tensor,
        batch: Batch,
    ) -> Tensor:
        return _attend(self, query_latent, query_rope, latent_cache, rope_cache, indices, sinks, batch)

    @classmethod
    def cases(cls, make: Inputs) -> Cases:
        return cls._with_sinks(make, SparseLatentAttention.cases(make))

    @classmethod
    def trial(cls, make: Inputs, spec: SparseLatentAttentionSpec) -> Cases:
        return cls._with_sinks(make, SparseLatentAttention.trial(make, spec))

    @staticmethod
    def _with_sinks(make: Inputs, calls: Cases) -> Cases:
        for spec, arguments, label in calls:
            sinks = make.normal(arguments["query_latent"].shape[1], scale=2, dtype=torch.float32) + 2
            batch = arguments.pop("batch")
            yield spec, arguments | {"sinks": sinks, "batch": batch}, label
