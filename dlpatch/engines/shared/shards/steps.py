"""The views of a step and of a cache that attention needs when ranks share out the tokens.

A block id names a block on every rank. Together those hold `ranks` blocks of consecutive tokens.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate
from typing import Protocol

import torch
from torch import Tensor

from dlpatch.kernels import state
from dlpatch.kernels.batch import Batch
from dlpatch.kernels.limits import CacheLayout
from dlpatch.kernels.ops.shards.layout import ShardSpec
from dlpatch.kernels.transfer import upload

__all__ = ["Peers", "Run", "gathered", "runs_of", "with_whole_blocks"]


class Peers(Protocol):
    """The ranks that share out the tokens."""

    def all_gather(self, input_: Tensor, dim: int) -> Tensor: ...

    def all_reduce(self, input_: Tensor) -> Tensor: ...

    def reduce_scatter(self, input_: Tensor, dim: int) -> Tensor: ...


@dataclass(frozen=True)
class Run:
    """Neighbouring rows of a step, which all decode or all prefill."""

    tokens: slice
    batch: Batch
    #: For a prefill, the blocks to gather. Its batch addresses the result.
    blocks: Tensor | None = None


def runs_of(batch: Batch, ranks: int, block_size: int, most_tokens: int) -> list[Run]:
    """Cuts a step into runs. One of several prefills has at most `most_tokens` to gather."""
    if "runs of shards" not in batch.memo:
        counts = [-(-length // (ranks * block_size)) for length in batch.kv_lens]
        batch.memo["runs of shards"] = [
            _run(batch, rows, counts[rows], ranks, block_size)
            for rows in _cut(batch, counts, most_tokens // (ranks * block_size))
        ]
    runs: list[Run] = batch.memo["runs of shards"]
    return runs


def _cut(batch: Batch, counts: list[int], most_blocks: int) -> Iterator[slice]:
    first, blocks, decodes = 0, 0, [new == 1 for new in batch.query_lens]
    for row, count in enumerate(counts):
        is_full = not decodes[row] and blocks + count > most_blocks
        if row > first and (decodes[row] != decodes[first] or is_full):
            yield slice(first, row)
            first, blocks = row, 0
        blocks += count
    yield slice(first, len(batch))


def _run(batch: Batch, rows: slice, counts: list[int], ranks: int, block_size: int) -> Run:
    new, totals, table = batch.query_lens[rows], batch.kv_lens[rows], batch.block_table[rows]
    tokens, device = slice(batch.query_starts[rows.start], batch.query_starts[rows.stop]), table.device
    if new[0] == 1:
        own = batch.derived(query_lens=new, kv_lens=totals, block_table=table, slots=batch.slots[tokens])
        return Run(tokens, own)
    places = [row * table.shape[1] + column for row, count in enumerate(counts) for column in range(count)]
    firsts = [ranks * blocks for blocks in accumulate(counts[:-1], initial=0)]
    columns = torch.arange(ranks * max(counts), device="cpu")
    in_order = (columns.new_tensor(firsts)[:, None] + columns).clamp(max=ranks * len(places) - 1)
    stops = [first * block_size + total for first, total in zip(firsts, totals, strict=True)]
    slots = [torch.arange(stop - count, stop, device="cpu") for stop, count in zip(stops, new, strict=True)]
    whole = batch.derived(
        query_lens=new,
        kv_lens=totals,
        block_table=upload(in_order, device, torch.int32),
        slots=upload(torch.cat(slots), device, torch.int32),
    )
    return Run(tokens, whole, table.flatten().index_select(0, upload(places, device, torch.int32)))


def gathered(cache: Tensor, blocks: Tensor, shard: ShardSpec, peers: Peers, layout: CacheLayout) -> Tensor:
    """Returns a cache of what all ranks hold in these blocks, with the tokens in their order."""
    stored, block_size, run = state.as_stored(cache, layout), cache.shape[1], shard.interleave
    # In some layouts, a block has several planes, each with a part of every token.
    planes = 1 if stored is cache else stored.shape[1]
    shards = peers.all_gather(cache.index_select(0, blocks), 0)
    by_turn = shards.view(shard.ranks, len(blocks), planes, block_size // run, -1).permute(1, 2, 3, 0, 4)
    by_block = by_turn.reshape(len(blocks), planes, shard.ranks, -1).transpose(1, 2)
    return by_block.contiguous().view(-1, *cache.shape[1:])


def with_whole_blocks(batch: Batch, shard: ShardSpec, peers: Peers) -> Batch:
    """Returns the step for a cache that every rank holds whole, as `ranks` blocks for each block id."""
    if "whole blocks" not in batch.memo:
        slots, table, run = batch.slots, batch.block_table, shard.interleave
        # Only a token's own rank knows its slot. On the others, and for padding, that is the spare slot 0.
        own = (slots // run * shard.ranks + shard.rank) * run + slots % run
        parts = torch.arange(shard.ranks, dtype=table.dtype, device=table.device)
        batch.memo["whole blocks"] = batch.derived(
            slots=peers.all_reduce(own.masked_fill(slots == 0, 0)),
            block_table=torch.add(parts, table[..., None], alpha=shard.ranks).flatten(1),
        )
    whole: Batch = batch.memo["whole blocks"]
    return whole
