"""Writes to the paged cache."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dlpatch.kernels.batch import Batch
from dlpatch.kernels.inputs import Inputs
from dlpatch.kernels.op import Cases, Op, Spec
from dlpatch.kernels.state import PagedCache, write

__all__ = [
    "CacheSpec",
    "CacheWrite",
    "LatentCacheSpec",
    "LatentCacheWrite",
    "latent_arguments",
    "latent_steps",
]


@dataclass(frozen=True, kw_only=True)
class CacheSpec(Spec):
    kv_heads: int
    head_dim: int


@dataclass(frozen=True, kw_only=True)
class LatentCacheSpec(Spec):
    latent_dim: int
    rope_dim: int


class CacheWrite(Op[CacheSpec]):
    """Stores key and value [tokens, kv_heads, head_dim] at `batch.slots`."""

    name = "cache_write"
    caches = ("key_cache", "value_cache")
    state_kind = PagedCache()

    def __call__(
        self, key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, batch: Batch
    ) -> None:
        write(key_cache, key, batch.slots, self.limits.cache_layout)
        write(value_cache, value, batch.slots, self.limits.cache_layout)

    @classmethod
    def tolerance(cls, dtype: torch.dtype) -> float:
        return 0.0

    @classmethod
    def cases(cls, make: Inputs) -> Cases:
        for variant, (heads, dim) in enumerate([(2, 128), (3, 64), (1, 20)]):
            spec = CacheSpec(dtype=make.dtype, kv_heads=heads, head_dim=dim)
            for batch, block_size, label in make.batches(variant):
                yield spec, cls._arguments(make, spec, batch, block_size), label

    @classmethod
    def trial(cls, make: Inputs, spec: CacheSpec) -> Cases:
        batch, block_size, label = next(make.trial_batches())
        yield spec, cls._arguments(make, spec, batch, block_size), label

    @classmethod
    def _arguments(cls, make: Inputs, spec: CacheSpec, batch: Batch, block_size: int) -> dict[str, Any]:
        heads, dim = spec.kv_heads, spec.head_dim
        _, key, value = make.fused(len(batch.slots), (2, heads, heads), dim)
        caches = {name: make.cache(batch, block_size, heads, dim) for name in cls.caches}
        return {"key": key, "value": value, **caches, "batch": batch}


def latent_arguments(
    make: Inputs, batch: Batch, block_size: int, dims: dict[str, int], heads: tuple[int, ...] = ()
) -> dict[str, Any]:
    """Returns the arguments of an MLA op. `dims` names its two inputs, which are [tokens, *heads, dim]."""
    sizes = list(dims.values())
    parts = make.normal(len(batch.slots), *heads, sum(sizes)).split_with_sizes(sizes, -1)
    latent, rope = (make.cache(batch, block_size, 1, size) for size in sizes)
    return {**dict(zip(dims, parts, strict=True)), "latent_cache": latent, "rope_cache": rope, "batch": batch}


def latent_steps(
    make: Inputs, names: tuple[str, str], heads: tuple[int, ...] = ()
) -> Iterator[tuple[int, int, dict[str, Any], str]]:
    """Yields the latent size, the rope size, the arguments and a label for each case of an MLA op."""
    for variant, dims in enumerate([(512, 64), (32, 16)]):
        for batch, block_size, label in make.batches(variant):
            named = dict(zip(names, dims, strict=True))
            yield *dims, latent_arguments(make, batch, block_size, named, heads), label


class LatentCacheWrite(Op[LatentCacheSpec]):
    """Stores MLA's normalised latent [tokens, latent_dim] and rotated rope key [tokens, rope_dim].

    Each has a cache of its own with one head, as kernels that take them apart need both contiguous.
    """

    name = "latent_cache_write"
    caches = ("latent_cache", "rope_cache")
    state_kind = PagedCache()

    def __call__(
        self, latent: Tensor, rope: Tensor, latent_cache: Tensor, rope_cache: Tensor, batch: Batch
    ) -> None:
        write(latent_cache, latent, batch.slots, self.limits.cache_layout)
        write(rope_cache, rope, batch.slots, self.limits.cache_layout)

    @classmethod
    def tolerance(cls, dtype: torch.dtype) -> float:
        return 0.0

    @classmethod
    def cases(cls, make: Inputs) -> Cases:
        for latent, rope, arguments, label in latent_steps(make, ("latent", "rope")):
            yield LatentCacheSpec(dtype=make.dtype, latent_dim=latent, rope_dim=rope), arguments, label

    @classmethod
    def trial(cls, make: Inputs, spec: LatentCacheSpec) -> Cases:
        batch, block_size, label = next(make.trial_batches())
        dims = {"latent": spec.latent_dim, "rope": spec.rope_dim}
        yield spec, latent_arguments(make, batch, block_size, dims), label
