"""Decode attention over one rank's shard of the cache. It returns what is needed to join all shards."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from dlpatch.kernels import state
from dlpatch.kernels.batch import Batch
from dlpatch.kernels.graph import refuse_capture
from dlpatch.kernels.inputs import Inputs
from dlpatch.kernels.op import Cases, Op
from dlpatch.kernels.ops.attention import AttentionSpec, LatentAttentionSpec, level
from dlpatch.kernels.ops.cache import latent_arguments
from dlpatch.kernels.ops.shards.layout import ShardSpec

__all__ = [
    "ShardAttention",
    "ShardAttentionSpec",
    "ShardLatentAttention",
    "ShardLatentAttentionSpec",
    "attend_to_shard",
    "latent_shard_arguments",
    "no_tokens",
    "shard_steps",
    "shard_trial_step",
]

# The most keys that the reference gathers at once.
_KEYS_PER_CHUNK = 32768
# The cached tokens of each sequence. Some ranks hold nothing of the first ones.
_CACHED = (0, 1, 15, 16, 127, 128, 300, 700)
_Spec = TypeVar("_Spec", bound=ShardSpec)


@dataclass(frozen=True, kw_only=True)
class ShardAttentionSpec(ShardSpec, AttentionSpec):
    pass


@dataclass(frozen=True, kw_only=True)
class ShardLatentAttentionSpec(ShardSpec, LatentAttentionSpec):
    pass


def no_tokens(query: Tensor) -> tuple[Tensor, Tensor]:
    """Returns results to fill, which are also those of a step without tokens."""
    return query.new_empty(query.shape), query.new_empty(query.shape[:2], dtype=torch.float32)


def attend_to_shard(
    op: Op[Any],
    queries: Sequence[Tensor],
    caches: Sequence[Tensor],
    positions: Tensor,
    batch: Batch,
    unpack: Callable[..., Sequence[Tensor]] = lambda *rows: rows,
) -> tuple[Tensor, Tensor]:
    """Attends over this rank's `positions` [rows, any width], of which -1 stands for nothing.

    `unpack` turns the caches' rows into keys and values or, with two parts of a query, latents and rope keys.
    """
    output, logs = no_tokens(queries[0])
    step, cap = max(1, _KEYS_PER_CHUNK // positions.shape[1]), getattr(op.spec, "soft_cap", None)
    for rows in (slice(first, first + step) for first in range(0, len(batch), step)):
        is_filler, table = positions[rows] < 0, batch.block_table[rows]
        # A filler reads the sequence's first slot, which may hold NaN if the rank has no token.
        places = positions[rows].clamp(min=0).long()
        found = unpack(*(state.read(cache, table, places, op.limits.cache_layout) for cache in caches))
        keys, values = (x.masked_fill(is_filler[..., None, None], 0).float().transpose(1, 2) for x in found)
        if len(queries) > 1:
            keys, values = torch.cat((keys, values), -1), keys
        query = torch.cat([part[rows] for part in queries], -1).float().unflatten(1, (keys.shape[1], -1))
        scores = query @ keys.mT * op.spec.scale
        if cap:
            scores = torch.tanh(scores / cap) * cap
        scores = scores.masked_fill(is_filler[:, None, None], -torch.inf)
        largest = scores.amax(-1, keepdim=True).clamp(min=torch.finfo(torch.float32).min)
        shares = (scores - largest).exp()
        total = shares.sum(-1, keepdim=True)
        output[rows] = (shares @ values / total.clamp(min=1)).flatten(1, 2)
        logs[rows] = (largest + total.log()).flatten(1)
    return output, logs


def _all_held(spec: ShardSpec, batch: Batch) -> Tensor:
    refuse_capture("attention runs the reference, whose shapes follow the lengths")
    own = spec.own_part(batch)
    positions = torch.arange(max([1, *own.kv_lens]), dtype=torch.int32, device=batch.slots.device)
    return positions.expand(len(batch), -1).masked_fill(positions >= own.device_kv_lens[:, None], -1)


def shard_steps(make: Inputs, specs: Sequence[_Spec]) -> Iterator[tuple[_Spec, Batch, int, str]]:
    sizes = make.limits.block_sizes or (16, 128)
    for variant, spec in enumerate(specs):
        block_size = sizes[variant % len(sizes)]
        for label, cached in {"decode": _CACHED, "first token": (0,), "empty": ()}.items():
            batch = make.batch([(length, 1) for length in cached], block_size)
            yield spec, batch, block_size, f"{label}, blocks of {block_size}"


def shard_trial_step(make: Inputs, spec: ShardSpec) -> tuple[Batch, int]:
    block_size = make.limits.block_size(16)
    return make.batch([(0, 1), (spec.ranks * (block_size + 5), 1), (37, 1)], block_size), block_size


class ShardAttention(Op[ShardAttentionSpec]):
    """Attends with one query a sequence, over those of its `kv_lens` tokens that this rank holds.

    Returns the result, and the float32 log of each softmax's denominator, [tokens, heads]. Where the rank
    holds no token, those are zeros and -inf. Every row of the table has a block. The spec has no window.
    """

    name = "shard_attention"
    caches = ("key_cache", "value_cache")
    state_kind = state.PagedCache()

    def __call__(
        self, query: Tensor, key_cache: Tensor, value_cache: Tensor, batch: Batch
    ) -> tuple[Tensor, Tensor]:
        return attend_to_shard(self, [query], [key_cache, value_cache], _all_held(self.spec, batch), batch)

    @classmethod
    def cases(cls, make: Inputs) -> Cases:
        plain = ShardAttentionSpec(
            dtype=make.dtype, heads=8, kv_heads=1, head_dim=128, scale=0.15, ranks=2, rank=1
        )
        specs = [
            plain,
            replace(plain, heads=6, kv_heads=2, head_dim=256, ranks=3, rank=2, interleave=16),
            replace(plain, heads=2, head_dim=20, soft_cap=2.0, rank=0, interleave=4),
        ]
        for spec, batch, block_size, label in shard_steps(make, specs):
            yield spec, cls._arguments(make, spec, batch, block_size), label

    @classmethod
    def trial(cls, make: Inputs, spec: ShardAttentionSpec) -> Cases:
        arguments = cls._arguments(make, spec, *shard_trial_step(make, spec))
        level(spec, arguments["query"])
        yield spec, arguments, "decode"

    @staticmethod
    def _arguments(make: Inputs, spec: ShardAttentionSpec, batch: Batch, block_size: int) -> dict[str, Any]:
        query = make.fused(len(batch), (spec.heads, 1), spec.head_dim)[0]
        keys, values = (make.cache(batch, block_size, spec.kv_heads, spec.head_dim) for _ in range(2))
        return {"query": query, "key_cache": keys, "value_cache": values, "batch": batch}


class ShardLatentAttention(Op[ShardLatentAttentionSpec]):
    """Computes `LatentAttention` over this rank's tokens, with the steps and results of `ShardAttention`."""

    name = "shard_latent_attention"
    caches = ("latent_cache", "rope_cache")
    state_kind = state.PagedCache()

    def __call__(
        self, query_latent: Tensor, query_rope: Tensor, latent_cache: Tensor, rope_cache: Tensor, batch: Batch
    ) -> tuple[Tensor, Tensor]:
        positions = _all_held(self.spec, batch)
        return attend_to_shard(self, [query_latent, query_rope], [latent_cache, rope_cache], positions, batch)

    @classmethod
    def cases(cls, make: Inputs) -> Cases:
        plain = ShardLatentAttentionSpec(
            dtype=make.dtype, heads=4, latent_dim=512, rope_dim=64, scale=0.07, ranks=2, rank=1
        )
        specs = [plain, replace(plain, latent_dim=32, rope_dim=16, ranks=4, rank=2, interleave=8)]
        for spec, batch, block_size, label in shard_steps(make, specs):
            yield spec, latent_shard_arguments(make, spec, batch, block_size), label

    @classmethod
    def trial(cls, make: Inputs, spec: ShardLatentAttentionSpec) -> Cases:
        arguments = latent_shard_arguments(make, spec, *shard_trial_step(make, spec))
        level(spec, arguments["query_latent"], arguments["query_rope"])
        yield spec, arguments, "decode"


def latent_shard_arguments(
    make: Inputs,
    spec: LatentAttentionSpec,
    batch: Batch,
    block_size: int,
    **more: Tensor,
) -> dict[str, Any]:
    dims = {"query_latent": spec.latent_dim, "query_rope": spec.rope_dim}
    arguments = latent_arguments(make, batch, block_size, dims, (spec.heads,))
    return {name: x for name, x in arguments.items() if name != "batch"} | more | {"batch": batch}
