"""Attention with a learned bias by distance, which Inkling has in place of a rotary embedding."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from dlpatch.kernels import state
from dlpatch.kernels.batch import Batch
from dlpatch.kernels.graph import refuse_capture
from dlpatch.kernels.inputs import Inputs
from dlpatch.kernels.op import Cases, Op
from dlpatch.kernels.ops.attention import QUERIES_PER_CHUNK, HeadsSpec, attend, level, reader

__all__ = ["RelativeAttention", "RelativeAttentionSpec"]


@dataclass(frozen=True, kw_only=True)
class RelativeAttentionSpec(HeadsSpec):
    kv_heads: int
    head_dim: int
    #: The size of the vector from which a query's biases are made.
    rank: int
    #: Distances below this have a bias.
    extent: int
    #: How many tokens a query sees, itself included.
    sliding_window: int | None = None


class RelativeAttention(Op[RelativeAttentionSpec]):
    """Attends causally over the paged cache, and adds (relative @ table)[distance] to each scaled score.

    relative is [tokens, heads, rank], and table is [rank, extent]. sinks is [tokens, heads] or None: one more
    logit in each softmax, whose value is zero. This step's keys and values are already in the cache.
    """

    name = "relative_attention"
    caches = ("key_cache", "value_cache")
    state_kind = state.PagedCache()

    def __call__(
        self,
        query: Tensor,
        key_cache: Tensor,
        value_cache: Tensor,
        relative: Tensor,
        table: Tensor,
        sinks: Tensor | None,
        batch: Batch,
    ) -> Tensor:
        refuse_capture(
            "attention with a bias by distance runs the reference, whose shapes follow the lengths"
        )
        spec, read = self.spec, reader(key_cache, value_cache, self.limits)
        output = query.new_empty(query.shape)
        for row, tokens, own in _query_chunks(batch):
            window = spec.sliding_window or own.stop
            positions = torch.arange(max(0, own.start - window + 1), own.stop, device=query.device)
            keys, values = read(batch.block_table[row : row + 1], positions[None])
            distance = positions[-len(own) :, None] - positions
            mask = (distance < 0) | (distance >= window)
            # The last column is for all greater distances.
            by_distance = functional.pad(relative[tokens].float() @ table.float(), (0, 1)).transpose(0, 1)
            bias = by_distance.gather(2, distance.clamp(0, spec.extent).expand(spec.heads, -1, -1))
            if sinks is not None:
                # A sink is a key and a value of zeros, with the logit as its bias.
                keys, values = (torch.cat((x, torch.zeros_like(x[:, :1])), 1) for x in (keys, values))
                bias = torch.cat((bias, sinks[tokens].float().T[..., None]), -1)
                mask = torch.cat((mask, torch.zeros_like(mask[:, :1])), -1)
            output[tokens] = attend(
                query[None, tokens], keys, values, mask[None], spec.scale, bias=bias[None]
            )
        return output

    @classmethod
    def cases(cls, make: Inputs) -> Cases:
        plain = RelativeAttentionSpec(
            dtype=make.dtype, heads=4, kv_heads=2, head_dim=128, scale=0.1, rank=16, extent=40
        )
        odd = replace(plain, heads=3, kv_heads=3, head_dim=20, rank=5, extent=7)
        for variant, spec in enumerate([plain, replace(plain, sliding_window=24, extent=24), odd]):
            yield from _calls(make, spec, make.batches(variant), has_sinks=variant > 0)

    @classmethod
    def trial(cls, make: Inputs, spec: RelativeAttentionSpec) -> Cases:
        return _calls(make, spec, make.trial_batches(spec.sliding_window), has_sinks=True)


def _query_chunks(batch: Batch) -> Iterator[tuple[int, slice, range]]:
    """Yields a row, some of its tokens, and their positions."""
    for row, (new, total) in enumerate(zip(batch.query_lens, batch.kv_lens, strict=True)):
        first, cached = batch.query_starts[row], total - new
        for begin in range(0, new, QUERIES_PER_CHUNK):
            end = min(begin + QUERIES_PER_CHUNK, new)
            yield row, slice(first + begin, first + end), range(cached + begin, cached + end)


def _calls(
    make: Inputs, spec: RelativeAttentionSpec, steps: Iterator[tuple[Batch, int, str]], has_sinks: bool
) -> Cases:
    for batch, block_size, label in steps:
        tokens, query = len(batch.slots), make.normal(len(batch.slots), spec.heads, spec.head_dim)
        level(spec, query)
        arguments = {
            "query": query,
            "key_cache": make.cache(batch, block_size, spec.kv_heads, spec.head_dim),
            "value_cache": make.cache(batch, block_size, spec.kv_heads, spec.head_dim),
            "relative": make.normal(tokens, spec.heads, spec.rank),
            "table": make.normal(spec.rank, spec.extent, scale=spec.rank**-0.5),
            "sinks": make.normal(tokens, spec.heads, scale=2) if has_sinks else None,
            "batch": batch,
        }
        yield spec, arguments, label
