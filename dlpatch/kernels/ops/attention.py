"""Attention: causal over the paged cache, causal over MLA's latent cache, and full within each image."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

import torch
from torch import Tensor

from dlpatch.kernels.batch import Batch
from dlpatch.kernels.graph import refuse_capture
from dlpatch.kernels.op import Op, Spec
from dlpatch.kernels.ops import cache

# The reference works in pieces, so that its memory grows with the context and not with its square.
_QUERIES_A_PIECE = 256
_KEYS_A_PIECE = 32768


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
class LatentAttentionSpec(HeadsSpec):
    latent_dim: int
    rope_dim: int


@dataclass(frozen=True, kw_only=True)
class VisionAttentionSpec(HeadsSpec):
    head_dim: int


def _attend(
    query: Tensor, keys: Tensor, values: Tensor, hidden: Tensor | None, scale: float, cap: float | None = None
) -> Tensor:
    """query [sequences, q, heads, dim] over keys and values [sequences, k, kv_heads, their dim]."""
    grouped = query.float().unflatten(2, (keys.shape[2], -1))
    scores = torch.einsum("sqhgd,skhd->shgqk", grouped, keys.float()) * scale
    if cap:
        scores = torch.tanh(scores / cap) * cap
    if hidden is not None:
        scores = scores.masked_fill(hidden[:, None, None], -torch.inf)
    mixed = torch.einsum("shgqk,skhd->sqhgd", scores.softmax(-1), values.float())
    return mixed.flatten(2, 3).flatten(0, 1).to(query.dtype)


def _pieces(batch: Batch) -> Iterator[tuple[slice, int, int]]:
    """Sequences with the same number of new tokens, and the range of those tokens to do at once."""
    most = max(1, _KEYS_A_PIECE // max(batch.kv_lens, default=1))
    start = 0
    for new, run in groupby(batch.query_lens):
        stop, step = start + len(list(run)), most if new == 1 else 1
        for first in range(start, stop, step):
            for begin in range(0, new, _QUERIES_A_PIECE):
                yield slice(first, min(first + step, stop)), begin, min(begin + _QUERIES_A_PIECE, new)
        start = stop


def _attend_causally(
    query: Tensor,
    batch: Batch,
    read: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]],
    scale: float,
    window: int | None = None,
    cap: float | None = None,
) -> Tensor:
    refuse_capture("attention runs the reference, whose shapes follow the lengths")
    results = []
    for rows, begin, end in _pieces(batch):
        new, count = batch.query_lens[rows.start], end - begin
        history = batch.device_kv_lens[rows].long()[:, None] - new
        asking = history + torch.arange(begin, end, device=query.device)
        width = max(batch.kv_lens[rows]) - new + end
        if window:
            width = min(width, window + count - 1)
        # Keys are counted back from the last query, and never leave the tokens that it may see: other
        # slots can hold NaN, and other entries of the block table anything.
        seen = asking[:, -1:] - torch.arange(width - 1, -1, -1, device=query.device)
        distance = asking[:, :, None] - seen[:, None, :]
        hidden = (distance < 0) | (seen < 0)[:, None, :]
        if window:
            hidden = hidden | (distance >= window)
        keys, values = read(batch.block_table[rows], seen.clamp_min(0))
        tokens = query[batch.query_starts[rows.start] : batch.query_starts[rows.stop]]
        results.append(
            _attend(tokens.unflatten(0, (-1, new))[:, begin:end], keys, values, hidden, scale, cap)
        )
    return torch.cat(results)


class PagedAttention(Op[AttentionSpec]):
    """Causal attention for prefill, decode and prefill over history. Returns [tokens, heads, head_dim].

    key and value are this step's, and are already in the cache: a kernel may read them from either.
    """

    name = "paged_attention"
    caches = ("key_cache", "value_cache")

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, batch: Batch
    ) -> Tensor:
        spec, layout = self.spec, self.limits.cache_layout

        def read(table: Tensor, seen: Tensor) -> tuple[Tensor, Tensor]:
            return cache.read(key_cache, table, seen, layout), cache.read(value_cache, table, seen, layout)

        if not batch:
            return torch.empty_like(query)
        return _attend_causally(query, batch, read, spec.scale, spec.sliding_window, spec.soft_cap)


class LatentAttention(Op[LatentAttentionSpec]):
    """MLA with the up-projections absorbed, for prefill and decode. Returns [tokens, heads, latent_dim].

    The queries are [tokens, heads, latent_dim] and [tokens, heads, rope_dim]. The latent is key and value.
    """

    name = "latent_attention"
    caches = ("latent_cache", "rope_cache")

    def __call__(
        self, query_latent: Tensor, query_rope: Tensor, latent_cache: Tensor, rope_cache: Tensor, batch: Batch
    ) -> Tensor:
        layout = self.limits.cache_layout

        def read(table: Tensor, seen: Tensor) -> tuple[Tensor, Tensor]:
            latent = cache.read(latent_cache, table, seen, layout)
            return torch.cat((latent, cache.read(rope_cache, table, seen, layout)), -1), latent

        if not batch:
            return torch.empty_like(query_latent)
        return _attend_causally(torch.cat((query_latent, query_rope), -1), batch, read, self.spec.scale)


class VisionAttention(Op[VisionAttentionSpec]):
    """Full attention within consecutive runs of `lengths` tokens. All are [tokens, heads, head_dim]."""

    name = "vision_attention"

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, lengths: Sequence[int]) -> Tensor:
        runs = zip(*(x.split_with_sizes(list(lengths)) for x in (query, key, value)), strict=True)
        results = [
            _attend(piece[None], keys[None], values[None], None, self.spec.scale)
            for queries, keys, values in runs
            for piece in queries.split(_QUERIES_A_PIECE)
        ]
        return torch.cat(results) if results else torch.empty_like(query)
