"""Attention over the paged cache with sinks, with ALiBi, with tokens that see later ones, or to an encoder.

Each is an op of its own, so that a kernel for `PagedAttention` cannot overlook what it adds.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from dlpatch.kernels import state
from dlpatch.kernels.batch import Batch
from dlpatch.kernels.graph import refuse_capture
from dlpatch.kernels.inputs import Inputs
from dlpatch.kernels.op import Cases, Op
from dlpatch.kernels.ops.attention import (
    QUERIES_PER_CHUNK,
    AttentionSpec,
    attend,
    attend_causally,
    paged_cases,
    paged_trial,
    reader,
)
from dlpatch.kernels.transfer import upload

__all__ = ["AlibiAttention", "CrossAttention", "SinkAttention", "SpanAttention"]

# The most keys that the reference of cross-attention gathers at once.
_KEYS_PER_CHUNK = 32768


def _specs(make: Inputs) -> list[AttentionSpec]:
    plain = AttentionSpec(dtype=make.dtype, heads=8, kv_heads=2, head_dim=64, scale=0.15)
    odd = replace(plain, heads=3, kv_heads=3, head_dim=20, soft_cap=2.0)
    return [plain, replace(plain, head_dim=128, sliding_window=24), odd]


def _before_batch(arguments: dict[str, Any], **added: Any) -> dict[str, Any]:
    return (
        {name: x for name, x in arguments.items() if name != "batch"} | added | {"batch": arguments["batch"]}
    )


class SinkAttention(Op[AttentionSpec]):
    """Attends like `PagedAttention`, with one more logit in each head's softmax, whose value is zero.

    sinks is [heads], in float32 or the spec's dtype. It is neither scaled nor capped.
    """

    name = "sink_attention"
    obeys_tree_mask = True
    caches = ("key_cache", "value_cache")
    state_kind = state.PagedCache()

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_cache: Tensor,
        value_cache: Tensor,
        sinks: Tensor,
        batch: Batch,
    ) -> Tensor:
        spec, read = self.spec, reader(key_cache, value_cache, self.limits)
        if not batch:
            return torch.empty_like(query)
        return attend_causally(
            query, batch, read, spec.scale, spec.sliding_window, spec.soft_cap, sinks=sinks
        )

    @classmethod
    def cases(cls, make: Inputs) -> Cases:
        return cls._with_sinks(make, paged_cases(make, _specs(make), has_trees=True))

    @classmethod
    def trial(cls, make: Inputs, spec: AttentionSpec) -> Cases:
        return cls._with_sinks(make, paged_trial(make, spec, spec.sliding_window))

    @staticmethod
    def _with_sinks(make: Inputs, calls: Cases) -> Cases:
        for index, (spec, arguments, label) in enumerate(calls):
            dtype = torch.float32 if index % 2 else make.dtype
            sinks = make.normal(arguments["query"].shape[1], scale=2, dtype=dtype) + 2
            yield spec, _before_batch(arguments, sinks=sinks), label


class AlibiAttention(Op[AttentionSpec]):
    """Attends like `PagedAttention`, and lowers each scaled and capped score by slope * distance.

    slopes is float32 [heads].
    """

    name = "alibi_attention"
    obeys_tree_mask = True
    caches = ("key_cache", "value_cache")
    state_kind = state.PagedCache()

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_cache: Tensor,
        value_cache: Tensor,
        slopes: Tensor,
        batch: Batch,
    ) -> Tensor:
        spec, read = self.spec, reader(key_cache, value_cache, self.limits)
        if not batch:
            return torch.empty_like(query)
        return attend_causally(
            query, batch, read, spec.scale, spec.sliding_window, spec.soft_cap, slopes=slopes
        )

    @classmethod
    def cases(cls, make: Inputs) -> Cases:
        return cls._with_slopes(paged_cases(make, _specs(make), has_trees=True))

    @classmethod
    def trial(cls, make: Inputs, spec: AttentionSpec) -> Cases:
        return cls._with_slopes(paged_trial(make, spec, spec.sliding_window))

    @staticmethod
    def _with_slopes(calls: Cases) -> Cases:
        for spec, arguments, label in calls:
            slopes = torch.logspace(-1, -8, arguments["query"].shape[1], base=2)
            yield spec, _before_batch(arguments, slopes=slopes), label


class SpanAttention(Op[AttentionSpec]):
    """Attends over the paged cache, where each token sees the positions from its first to before its stop.

    That serves the tokens of an image, which see each other. firsts and stops have a value for each token. A
    span holds the token's own position, and ends within the sequence. The spec has no window, as spans do.
    """

    name = "span_attention"
    caches = ("key_cache", "value_cache")
    state_kind = state.PagedCache()

    def __call__(
        self,
        query: Tensor,
        key_cache: Tensor,
        value_cache: Tensor,
        firsts: Sequence[int],
        stops: Sequence[int],
        batch: Batch,
    ) -> Tensor:
        refuse_capture("attention over spans takes them from the host")
        output, read = query.new_empty(query.shape), reader(key_cache, value_cache, self.limits)
        lower, upper = (upload(bounds, query.device)[None, :, None] for bounds in (firsts, stops))
        for row, tokens in _query_chunks(batch):
            positions = torch.arange(min(firsts[tokens]), max(stops[tokens]), device=query.device)
            keys, values = read(batch.block_table[row : row + 1], positions[None])
            mask = (positions < lower[:, tokens]) | (positions >= upper[:, tokens])
            output[tokens] = attend(
                query[None, tokens], keys, values, mask, self.spec.scale, self.spec.soft_cap
            )
        return output

    @classmethod
    def cases(cls, make: Inputs) -> Cases:
        return cls._with_spans(
            paged_cases(make, [replace(spec, sliding_window=None) for spec in _specs(make)])
        )

    @classmethod
    def trial(cls, make: Inputs, spec: AttentionSpec) -> Cases:
        return cls._with_spans(paged_trial(make, spec, None))

    @staticmethod
    def _with_spans(calls: Cases) -> Cases:
        for spec, arguments, label in calls:
            batch, firsts, stops = arguments["batch"], [], []
            # Every other run of 12 tokens is an image, and the window is 9.
            for new, total in zip(batch.query_lens, batch.kv_lens, strict=True):
                for position in range(total - new, total):
                    start, is_image = position // 12 * 12, position // 12 % 2
                    firsts.append(max(0, min(position - 8, start if is_image else position)))
                    stops.append(min(start + 12, total) if is_image else position + 1)
            kept = {name: x for name, x in arguments.items() if name not in ("key", "value")}
            yield spec, _before_batch(kept, firsts=firsts, stops=stops), label


class CrossAttention(Op[AttentionSpec]):
    """Attends from each row's queries to all `kv_lens` tokens of that row. The spec has no window.

    `kv_lens` are the encoder's, and may be less than `query_lens`. A graph's replay is given the decoder's
    batch, so a kernel in a graph must read the lengths from `device_kv_lens`.
    """

    name = "cross_attention"
    caches = ("key_cache", "value_cache")
    state_kind = state.PagedCache()

    def __call__(self, query: Tensor, key_cache: Tensor, value_cache: Tensor, batch: Batch) -> Tensor:
        output, read = query.new_empty(query.shape), reader(key_cache, value_cache, self.limits)
        whole_table = batch.block_table.shape[1] * key_cache.shape[1]
        width = whole_table if batch.static else max(batch.kv_lens, default=1)
        positions = torch.arange(width, device=query.device)
        step = max(1, _KEYS_PER_CHUNK // width) if batch.is_decode else 1
        for first in range(0, len(batch), step):
            rows = slice(first, min(first + step, len(batch)))
            tokens = slice(batch.query_starts[rows.start], batch.query_starts[rows.stop])
            lengths = batch.device_kv_lens[rows].long()[:, None]
            # Slots past a row's end may hold NaN, so its last token is read in their place.
            keys, values = read(batch.block_table[rows], positions.minimum(lengths - 1))
            queries, mask = query[tokens].unflatten(0, (len(keys), -1)), (positions >= lengths)[:, None]
            output[tokens] = attend(queries, keys, values, mask, self.spec.scale, self.spec.soft_cap)
        return output

    @classmethod
    def cases(cls, make: Inputs) -> Cases:
        plain = AttentionSpec(dtype=make.dtype, heads=6, kv_heads=6, head_dim=64, scale=0.15)
        return _without_new_keys(paged_cases(make, [plain, replace(plain, kv_heads=2, head_dim=20)]))

    @classmethod
    def trial(cls, make: Inputs, spec: AttentionSpec) -> Cases:
        return _without_new_keys(paged_trial(make, spec, None))


def _without_new_keys(calls: Cases) -> Cases:
    for spec, arguments, label in calls:
        yield spec, {name: x for name, x in arguments.items() if name not in ("key", "value")}, label


def _query_chunks(batch: Batch) -> Iterator[tuple[int, slice]]:
    for row, new in enumerate(batch.query_lens):
        start = batch.query_starts[row]
        for first in range(start, start + new, QUERIES_PER_CHUNK):
            yield row, slice(first, min(first + QUERIES_PER_CHUNK, start + new))
