"""Writes to a paged cache of int8 with fixed scales, and attention over it.

A value x is stored as clamp(round(x / scale + offset), -128, 127), computed in float32 with ties to even. It
is read as (stored - offset) * scale. Attention reads every key from the cache, this step's too, so a result
does not depend on how a prompt was cut into steps, or on how much of it was cached.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from dlpatch.kernels import state
from dlpatch.kernels.batch import Batch
from dlpatch.kernels.inputs import Inputs
from dlpatch.kernels.limits import CacheLayout
from dlpatch.kernels.op import Cases, Op, Packed, SpecT
from dlpatch.kernels.ops.attention import AttentionSpec, LatentAttentionSpec, attend_causally, level
from dlpatch.kernels.ops.cache import CacheSpec, LatentCacheSpec

__all__ = ["Int8CacheWrite", "Int8LatentAttention", "Int8LatentCacheWrite", "Int8PagedAttention"]

_Steps = Iterable[tuple[Batch, int, str]]
#: With this scale, about one value in a hundred of a case is beyond the range of int8.
_USUAL_SCALE = 0.02
_LATENT_SIZES = ((512, 64), (32, 16))


def _to_int8(x: Tensor, scale: Tensor, offset: Tensor | float = 0.0) -> Tensor:
    return (x.float() / scale + offset).round().clamp(-128, 127).to(torch.int8)


def _clear_ties(x: Tensor, scale: Tensor) -> None:
    """Zeroes the values that two right kernels could round apart."""
    x.masked_fill_(((x.float() / scale) % 1 - 0.5).abs() < 0.01, 0)


def _filled(make: Inputs, batch: Batch, block_size: int, shape: Iterable[int], layout: CacheLayout) -> Tensor:
    tokens = _to_int8(make.normal(sum(batch.kv_lens), *shape), torch.tensor(_USUAL_SCALE))
    return make.holding(batch, block_size, tokens, layout)


class _PagedOp(Op[SpecT]):
    caches = ("key_cache", "value_cache")
    packs = ("steps",)
    state_kind = state.PagedCache()

    def prepare(self, scales: Tensor, offsets: Tensor) -> Packed:
        """Takes float32 [2, kv_heads, head_dim], the keys' and then the values'. Offsets are whole numbers.

        A kernel may append to the result, so that it can still call the reference.
        """
        return scales, offsets


def _paged_state(
    make: Inputs, batch: Batch, block_size: int, shape: tuple[int, int], has_offsets: bool
) -> dict[str, Any]:
    caches = {
        name: _filled(make, batch, block_size, shape, make.limits.cache_layout) for name in _PagedOp.caches
    }
    scales = make.normal(2, *shape, scale=0.3, dtype=torch.float32).exp() * _USUAL_SCALE
    offsets = make.integers(-40, 40, 2, *shape, dtype=torch.float32) * has_offsets
    return {**caches, "steps": (scales, offsets), "batch": batch}


class Int8CacheWrite(_PagedOp[CacheSpec]):
    """Rounds key and value [tokens, kv_heads, head_dim] to int8, and stores them at `batch.slots`."""

    name = "int8_cache_write"

    def __call__(
        self, key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, steps: Packed, batch: Batch
    ) -> None:
        for x, cache, scale, offset in zip((key, value), (key_cache, value_cache), *steps[:2], strict=True):
            state.write(cache, _to_int8(x, scale, offset), batch.slots, self.limits.cache_layout)

    @classmethod
    def tolerance(cls, dtype: torch.dtype) -> float:
        return 0.0

    @classmethod
    def cases(cls, make: Inputs) -> Cases:
        for variant, (heads, dim) in enumerate([(2, 128), (3, 64), (1, 20)]):
            spec = CacheSpec(dtype=make.dtype, kv_heads=heads, head_dim=dim)
            yield from cls._calls(make, spec, make.batches(variant), has_offsets=variant != 1)

    @classmethod
    def trial(cls, make: Inputs, spec: CacheSpec) -> Cases:
        return cls._calls(make, spec, [next(make.trial_batches())], has_offsets=True)

    @staticmethod
    def _calls(make: Inputs, spec: CacheSpec, steps: _Steps, has_offsets: bool) -> Cases:
        heads, dim = spec.kv_heads, spec.head_dim
        for batch, block_size, label in steps:
            _, key, value = make.fused(len(batch.slots), (2, heads, heads), dim)
            rest = _paged_state(make, batch, block_size, (heads, dim), has_offsets)
            for x, scale in zip((key, value), rest["steps"][0], strict=True):
                _clear_ties(x, scale)
            yield spec, {"key": key, "value": value, **rest}, label


class Int8PagedAttention(_PagedOp[AttentionSpec]):
    """Attends like `PagedAttention`, over what `Int8CacheWrite` has stored. The query is not rounded."""

    name = "int8_paged_attention"
    obeys_tree_mask = True

    def __call__(
        self, query: Tensor, key_cache: Tensor, value_cache: Tensor, steps: Packed, batch: Batch
    ) -> Tensor:
        spec, layout = self.spec, self.limits.cache_layout

        def read(table: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
            keys, values = (
                (state.read(cache, table, positions, layout).float() - offset) * scale
                for cache, scale, offset in zip((key_cache, value_cache), *steps[:2], strict=True)
            )
            return keys, values

        if not batch:
            return torch.empty_like(query)
        return attend_causally(query, batch, read, spec.scale, spec.sliding_window, spec.soft_cap)

    @classmethod
    def cases(cls, make: Inputs) -> Cases:
        plain = AttentionSpec(dtype=make.dtype, heads=8, kv_heads=2, head_dim=128, scale=0.1)
        narrow = replace(plain, heads=2, kv_heads=1)
        specs = [
            plain,
            replace(plain, heads=9, kv_heads=3, head_dim=64),
            replace(plain, heads=2, kv_heads=2, head_dim=20),
            replace(narrow, sliding_window=24),
            replace(narrow, soft_cap=2.0),
        ]
        for variant, spec in enumerate(specs):
            yield from cls._calls(make, spec, make.batches(variant), has_offsets=variant != 1)
        yield from cls._calls(make, specs[3], make.tree_batches(0), has_offsets=True)

    @classmethod
    def trial(cls, make: Inputs, spec: AttentionSpec) -> Cases:
        return cls._calls(make, spec, make.trial_batches(spec.sliding_window), has_offsets=True)

    @staticmethod
    def _calls(make: Inputs, spec: AttentionSpec, steps: _Steps, has_offsets: bool) -> Cases:
        for batch, block_size, label in steps:
            query, _ = make.fused(len(batch.slots), (spec.heads, 2), spec.head_dim)
            level(spec, query)
            rest = _paged_state(make, batch, block_size, (spec.kv_heads, spec.head_dim), has_offsets)
            yield spec, {"query": query, **rest}, label


class _LatentOp(Op[SpecT]):
    caches = ("latent_cache", "rope_cache")
    state_kind = state.PagedCache()


def _latent_arguments(
    make: Inputs, batch: Batch, block_size: int, dims: dict[str, int], heads: tuple[int, ...] = ()
) -> dict[str, Any]:
    (latent_dim, rope_dim), layout = dims.values(), make.limits.int8_latent_layout
    parts = make.normal(len(batch.slots), *heads, latent_dim + rope_dim).split([latent_dim, rope_dim], -1)
    return {
        **dict(zip(dims, parts, strict=True)),
        "latent_cache": _filled(make, batch, block_size, (1, latent_dim), layout),
        "rope_cache": make.holding(batch, block_size, make.normal(sum(batch.kv_lens), 1, rope_dim), layout),
        "scale": torch.tensor([_USUAL_SCALE]),
        "batch": batch,
    }


class Int8LatentCacheWrite(_LatentOp[LatentCacheSpec]):
    """Stores like `LatentCacheWrite`, the latent as int8 and the rope key as it is.

    `scale` is float32 [1], and there is no offset. Both caches are in `Limits.int8_latent_layout`.
    """

    name = "int8_latent_cache_write"

    def __call__(
        self,
        latent: Tensor,
        rope: Tensor,
        latent_cache: Tensor,
        rope_cache: Tensor,
        scale: Tensor,
        batch: Batch,
    ) -> None:
        state.write(latent_cache, _to_int8(latent, scale), batch.slots, self.limits.int8_latent_layout)
        state.write(rope_cache, rope, batch.slots, self.limits.int8_latent_layout)

    @classmethod
    def tolerance(cls, dtype: torch.dtype) -> float:
        return 0.0

    @classmethod
    def cases(cls, make: Inputs) -> Cases:
        for variant, (latent, rope) in enumerate(_LATENT_SIZES):
            spec = LatentCacheSpec(dtype=make.dtype, latent_dim=latent, rope_dim=rope)
            yield from cls._calls(make, spec, make.batches(variant))

    @classmethod
    def trial(cls, make: Inputs, spec: LatentCacheSpec) -> Cases:
        return cls._calls(make, spec, [next(make.trial_batches())])

    @staticmethod
    def _calls(make: Inputs, spec: LatentCacheSpec, steps: _Steps) -> Cases:
        dims = {"latent": spec.latent_dim, "rope": spec.rope_dim}
        for batch, block_size, label in steps:
            arguments = _latent_arguments(make, batch, block_size, dims)
            _clear_ties(arguments["latent"], arguments["scale"])
            yield spec, arguments, label


class Int8LatentAttention(_LatentOp[LatentAttentionSpec]):
    """Attends like `LatentAttention`, over what `Int8LatentCacheWrite` has stored.

    The reference does not round the query. In bfloat16 a kernel may round it and the softmax's weights to
    int8, as the checkpoints' makers expect, and the tolerance allows for that.
    """

    name = "int8_latent_attention"
    obeys_tree_mask = True

    def __call__(
        self,
        query_latent: Tensor,
        query_rope: Tensor,
        latent_cache: Tensor,
        rope_cache: Tensor,
        scale: Tensor,
        batch: Batch,
    ) -> Tensor:
        layout = self.limits.int8_latent_layout

        def read(table: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
            latent = state.read(latent_cache, table, positions, layout).float() * scale
            return torch.cat((latent, state.read(rope_cache, table, positions, layout).float()), -1), latent

        if not batch:
            return torch.empty_like(query_latent)
        return attend_causally(torch.cat((query_latent, query_rope), -1), batch, read, self.spec.scale)

    @classmethod
    def tolerance(cls, dtype: torch.dtype) -> float:
        return super().tolerance(dtype) * (2 if dtype is torch.bfloat16 else 1)

    @classmethod
    def cases(cls, make: Inputs) -> Cases:
        for variant, (latent, rope) in enumerate(_LATENT_SIZES):
            spec = LatentAttentionSpec(
                dtype=make.dtype, heads=2, latent_dim=latent, rope_dim=rope, scale=0.07
            )
            yield from cls._calls(make, spec, make.batches(variant))
        yield from cls._calls(make, spec, make.tree_batches(0))

    @classmethod
    def trial(cls, make: Inputs, spec: LatentAttentionSpec) -> Cases:
        return cls._calls(make, spec, make.trial_batches())

    @staticmethod
    def _calls(make: Inputs, spec: LatentAttentionSpec, steps: _Steps) -> Cases:
        dims = {"query_latent": spec.latent_dim, "query_rope": spec.rope_dim}
        for batch, block_size, label in steps:
            arguments = _latent_arguments(make, batch, block_size, dims, (spec.heads,))
            level(spec, *(arguments[name] for name in dims))
            yield spec, arguments, label
