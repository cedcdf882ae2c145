"""Attention: causal over the paged cache, causal over MLA's latent cache, and full within each image."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, product
from typing import Any

import torch
from torch import Tensor

from dlpatch.kernels import state
from dlpatch.kernels.batch import Batch
from dlpatch.kernels.graph import refuse_capture
from dlpatch.kernels.inputs import Inputs
from dlpatch.kernels.limits import Limits
from dlpatch.kernels.op import Cases, Op, Spec
from dlpatch.kernels.ops.cache import latent_arguments, latent_steps

__all__ = [
    "QUERIES_PER_CHUNK",
    "AttentionSpec",
    "ChunkedAttention",
    "ChunkedAttentionSpec",
    "LatentAttention",
    "LatentAttentionSpec",
    "PagedAttention",
    "VisionAttention",
    "VisionAttentionSpec",
    "attend",
    "attend_causally",
    "level",
    "paged_cases",
    "paged_trial",
    "reader",
]

# The reference works in chunks, so that its memory grows with the context and not with its square.
QUERIES_PER_CHUNK = 256
_KEYS_PER_CHUNK = 32768


@dataclass(frozen=True, kw_only=True)
class HeadsSpec(Spec):
    heads: int
    scale: float


@dataclass(frozen=True, kw_only=True)
class AttentionSpec(HeadsSpec):
    kv_heads: int
    head_dim: int
    #: How many tokens a query sees, itself included.
    sliding_window: int | None = None
    #: Scaled scores become tanh(score / soft_cap) * soft_cap.
    soft_cap: float | None = None


@dataclass(frozen=True, kw_only=True)
class ChunkedAttentionSpec(HeadsSpec):
    kv_heads: int
    head_dim: int
    #: A query sees only the tokens of its own chunk. Chunks are counted from the start of the sequence.
    chunk_size: int


@dataclass(frozen=True, kw_only=True)
class LatentAttentionSpec(HeadsSpec):
    latent_dim: int
    rope_dim: int


@dataclass(frozen=True, kw_only=True)
class VisionAttentionSpec(HeadsSpec):
    head_dim: int


def attend(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor | None,
    scale: float,
    cap: float | None = None,
    bias: Tensor | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Attends with query [sequences, q, heads, dim] over keys and values [sequences, k, kv_heads, their dim].

    mask is [sequences, q, k], and is true where a query may not see a key. bias is [sequences, heads, q, k].
    """
    grouped = query.float().unflatten(2, (keys.shape[2], -1))
    scores = torch.einsum("sqhgd,skhd->shgqk", grouped, keys.float()) * scale
    if cap:
        scores = torch.tanh(scores / cap) * cap
    if bias is not None:
        scores = scores + bias.unflatten(1, scores.shape[1:3])
    if mask is not None:
        scores = scores.masked_fill(mask[:, None, None], -torch.inf)
    if sinks is not None:
        extra = sinks.float().view(*scores.shape[1:3], 1, 1).expand(*scores.shape[:-1], 1)
        scores = torch.cat((scores, extra), -1)
    mixed = torch.einsum("shgqk,skhd->sqhgd", scores.softmax(-1)[..., : keys.shape[1]], values.float())
    return mixed.flatten(2, 3).flatten(0, 1).to(query.dtype)


def _chunks(batch: Batch) -> Iterator[tuple[slice, int, int]]:
    """Yields sequences with the same number of new tokens, and the range of those tokens to do at once."""
    most = max(1, _KEYS_PER_CHUNK // max(batch.kv_lens, default=1))
    start = 0
    for new, run in groupby(batch.query_lens):
        stop, step = start + len(list(run)), most if new == 1 else 1
        for first in range(start, stop, step):
            for begin in range(0, new, QUERIES_PER_CHUNK):
                yield slice(first, min(first + step, stop)), begin, min(begin + QUERIES_PER_CHUNK, new)
        start = stop


def attend_causally(
    query: Tensor,
    batch: Batch,
    read: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]],
    scale: float,
    window: int | None = None,
    cap: float | None = None,
    is_chunked: bool = False,
    sinks: Tensor | None = None,
    slopes: Tensor | None = None,
) -> Tensor:
    """Attends over what `read` takes from the cache. With `is_chunked`, the window does not slide."""
    refuse_capture("attention runs the reference, whose shapes follow the lengths")
    results = []
    for rows, begin, end in _chunks(batch):
        new, count = batch.query_lens[rows.start], end - begin
        num_cached_tokens = batch.device_kv_lens[rows].long()[:, None] - new
        query_positions = num_cached_tokens + torch.arange(begin, end, device=query.device)
        width = max(batch.kv_lens[rows]) - new + end
        span = slice(batch.query_starts[rows.start], batch.query_starts[rows.stop])
        tree = (
            None if batch.tree_mask is None else batch.tree_mask[span].unflatten(0, (-1, new))[:, begin:end]
        )
        if window:
            width = min(width, window + count - 1 + (0 if tree is None else tree.shape[-1]))
        # Keys are counted back from the last query, and never leave the tokens that it may see: other
        # slots can hold NaN, and other entries of the block table anything.
        key_positions = query_positions[:, -1:] - torch.arange(width - 1, -1, -1, device=query.device)
        distance = query_positions[:, :, None] - key_positions[:, None, :]
        mask = (distance < 0) | (key_positions < 0)[:, None, :]
        if tree is not None:
            # From here on, positions and distances are those in each token's own branch.
            columns = distance.clamp(0, tree.shape[-1] - 1)
            mask = mask | (tree.gather(-1, columns) & (distance == columns))
            distance = distance - tree.cumsum(-1).gather(-1, columns)
            query_positions = query_positions - tree.sum(-1)
        if window:
            firsts = query_positions // window * window if is_chunked else query_positions - window + 1
            mask = mask | (distance > (query_positions - firsts)[:, :, None])
            key_positions = key_positions.maximum(firsts.amin(1, keepdim=True))
        keys, values = read(batch.block_table[rows], key_positions.clamp_min(0))
        tokens = query[span].unflatten(0, (-1, new))[:, begin:end]
        bias = None if slopes is None else -slopes[:, None, None] * distance[:, None]
        results.append(attend(tokens, keys, values, mask, scale, cap, bias, sinks))
    return torch.cat(results)


def reader(
    key_cache: Tensor, value_cache: Tensor, limits: Limits
) -> Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]:
    def read(table: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        keys = state.read(key_cache, table, positions, limits.cache_layout)
        return keys, state.read(value_cache, table, positions, limits.cache_layout)

    return read


def _paged_arguments(
    make: Inputs, spec: AttentionSpec | ChunkedAttentionSpec, batch: Batch, block_size: int
) -> dict[str, Any]:
    heads, dim = spec.kv_heads, spec.head_dim
    query, key, value = make.fused(len(batch.slots), (spec.heads, heads, heads), dim)
    caches = {
        "key_cache": make.cache(batch, block_size, heads, dim, key),
        "value_cache": make.cache(batch, block_size, heads, dim, value),
    }
    return {"query": query, "key": key, "value": value, **caches, "batch": batch}


def paged_cases(
    make: Inputs, specs: Sequence[AttentionSpec | ChunkedAttentionSpec], has_trees: bool = False
) -> Cases:
    for kind, (variant, spec) in product(
        (make.batches, make.tree_batches)[: 1 + has_trees], enumerate(specs)
    ):
        for batch, block_size, label in kind(variant):
            yield spec, _paged_arguments(make, spec, batch, block_size), label


def level(spec: HeadsSpec, *queries: Tensor) -> None:
    """Scales queries so that scores are of a usual size. Large ones would magnify every rounding."""
    for query in queries:
        query.mul_(1.5 / (spec.scale * sum(each.shape[-1] for each in queries) ** 0.5))


def paged_trial(make: Inputs, spec: AttentionSpec | ChunkedAttentionSpec, window: int | None) -> Cases:
    for batch, block_size, label in make.trial_batches(window):
        arguments = _paged_arguments(make, spec, batch, block_size)
        level(spec, arguments["query"])
        yield spec, arguments, label


class PagedAttention(Op[AttentionSpec]):
    """Attends causally, in prefill, decode and prefill over cached tokens. Returns [tokens, heads, head_dim].

    key and value are this step's, and are already in the cache: a kernel may read them from either.
    """

    name = "paged_attention"
    obeys_tree_mask = True
    caches = ("key_cache", "value_cache")
    state_kind = state.PagedCache()

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, batch: Batch
    ) -> Tensor:
        spec, read = self.spec, reader(key_cache, value_cache, self.limits)
        if not batch:
            return torch.empty_like(query)
        return attend_causally(query, batch, read, spec.scale, spec.sliding_window, spec.soft_cap)

    @classmethod
    def cases(cls, make: Inputs) -> Cases:
        plain = AttentionSpec(dtype=make.dtype, heads=8, kv_heads=2, head_dim=128, scale=0.15)
        narrow = replace(plain, heads=2, kv_heads=1)
        specs = [
            plain,
            replace(plain, heads=9, kv_heads=3, head_dim=64),
            replace(plain, heads=2, kv_heads=2, head_dim=20),
            replace(narrow, sliding_window=24),
            replace(narrow, soft_cap=2.0),
        ]
        return paged_cases(make, specs, has_trees=True)

    @classmethod
    def trial(cls, make: Inputs, spec: AttentionSpec) -> Cases:
        return paged_trial(make, spec, spec.sliding_window)


class ChunkedAttention(Op[ChunkedAttentionSpec]):
    """Attends like `PagedAttention`, but only within fixed chunks of the sequence, as Llama 4 does."""

    name = "chunked_attention"
    obeys_tree_mask = True
    caches = ("key_cache", "value_cache")
    state_kind = state.PagedCache()

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, batch: Batch
    ) -> Tensor:
        spec, read = self.spec, reader(key_cache, value_cache, self.limits)
        if not batch:
            return torch.empty_like(query)
        return attend_causally(query, batch, read, spec.scale, spec.chunk_size, is_chunked=True)

    @classmethod
    def cases(cls, make: Inputs) -> Cases:
        spec = ChunkedAttentionSpec(
            dtype=make.dtype, heads=2, kv_heads=1, head_dim=128, scale=0.15, chunk_size=24
        )
        return paged_cases(make, [spec], has_trees=True)

    @classmethod
    def trial(cls, make: Inputs, spec: ChunkedAttentionSpec) -> Cases:
        return paged_trial(make, spec, spec.chunk_size)


class LatentAttention(Op[LatentAttentionSpec]):
    """Computes MLA with absorbed up-projections, in prefill and decode. Returns [tokens, heads, latent_dim].

    The queries are [tokens, heads, latent_dim] and [tokens, heads, rope_dim]. The latent is key and value.
    """

    name = "latent_attention"
    obeys_tree_mask = True
    caches = ("latent_cache", "rope_cache")
    state_kind = state.PagedCache()

    def __call__(
        self, query_latent: Tensor, query_rope: Tensor, latent_cache: Tensor, rope_cache: Tensor, batch: Batch
    ) -> Tensor:
        layout = self.limits.cache_layout

        def read(table: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
            latent = state.read(latent_cache, table, positions, layout)
            return torch.cat((latent, state.read(rope_cache, table, positions, layout)), -1), latent

        if not batch:
            return torch.empty_like(query_latent)
        return attend_causally(torch.cat((query_latent, query_rope), -1), batch, read, self.spec.scale)

    @classmethod
    def cases(cls, make: Inputs) -> Cases:
        for latent, rope, arguments, label in latent_steps(make, ("query_latent", "query_rope"), heads=(2,)):
            spec = LatentAttentionSpec(
                dtype=make.dtype, heads=2, latent_dim=latent, rope_dim=rope, scale=0.07
            )
            yield spec, arguments, label
        spec, dims = replace(spec, latent_dim=512, rope_dim=64), {"query_latent": 512, "query_rope": 64}
        for batch, block_size, label in make.tree_batches(0):
            yield spec, latent_arguments(make, batch, block_size, dims, (spec.heads,)), label

    @classmethod
    def trial(cls, make: Inputs, spec: LatentAttentionSpec) -> Cases:
        dims = {"query_latent": spec.latent_dim, "query_rope": spec.rope_dim}
        for batch, block_size, label in make.trial_batches():
            arguments = latent_arguments(make, batch, block_size, dims, (spec.heads,))
            level(spec, *(arguments[name] for name in dims))
            yield spec, arguments, label


class VisionAttention(Op[VisionAttentionSpec]):
    """Attends fully within consecutive runs of `lengths` tokens. All are [tokens, heads, head_dim]."""

    name = "vision_attention"

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, lengths: Sequence[int]) -> Tensor:
        runs = zip(*(x.split_with_sizes(list(lengths)) for x in (query, key, value)), strict=True)
        results = [
            attend(chunk[None], keys[None], values[None], None, self.spec.scale)
            for queries, keys, values in runs
            for chunk in queries.split(QUERIES_PER_CHUNK)
        ]
        return torch.cat(results) if results else torch.empty_like(query)

    @classmethod
    def cases(cls, make: Inputs) -> Cases:
        for dim, lengths in product((128, 80), ([64, 64, 16], [1, 270, 7])):
            spec = VisionAttentionSpec(dtype=make.dtype, heads=3, head_dim=dim, scale=0.15)
            query, key, value = make.fused(sum(lengths), (3, 3, 3), dim)
            yield spec, {"query": query, "key": key, "value": value, "lengths": lengths}, f"runs of {lengths}"

    @classmethod
    def trial(cls, make: Inputs, spec: VisionAttentionSpec) -> Cases:
        lengths = [20, 36]
        query, key, value = make.fused(sum(lengths), [spec.heads] * 3, spec.head_dim)
        level(spec, query)
        yield spec, {"query": query, "key": key, "value": value, "lengths": lengths}, f"runs of {lengths}"
