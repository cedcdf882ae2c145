"""Cuts a step's attention into tiles and splits, and launches it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from dlpatch.kernels.batch import Batch
from dlpatch.kernels.graph import refuse_capture
from dlpatch.kernels.limits import Limits
from dlpatch.kernels.op import Packed
from dlpatch.kernels.portable.attention.kernel import attend, merge
from dlpatch.kernels.portable.base import Tile, cdiv, dense, padded
from dlpatch.kernels.portable.cache import run_of
from dlpatch.kernels.transfer import upload

__all__ = ["Attention", "longest_context"]

_MOST_SPLITS = 64
# A shorter split would not pay for its share of the merge.
_SHORTEST_SPLIT = 128
# A sequence with more rows than this many short tiles gets tall ones.
_MOST_SHORT_TILES = 2


class _Work(NamedTuple):
    """The programs of one launch, for each head of the cache."""

    is_tall: bool
    programs: int
    #: [programs, 2]: the sequence and the first row of each. None: every sequence has one token.
    tiles: Tensor | None = None


def longest_context(batch: Batch, block_size: int) -> int:
    """Returns a bound on the lengths, which in a graph holds for every replay."""
    return batch.block_table.shape[1] * block_size if batch.static else max(batch.kv_lens)


def _skips(batch: Batch) -> Tensor | None:
    """Returns how many keys each token skips up to each distance, or -1 at a hidden one, and then in all."""
    if batch.tree_mask is None:
        return None
    if _skips not in batch.memo:
        counts = batch.tree_mask.cumsum(-1, dtype=torch.int32)
        batch.memo[_skips] = torch.cat((counts.masked_fill(batch.tree_mask, -1), counts[:, -1:]), -1)
    skips: Tensor = batch.memo[_skips]
    return skips


@dataclass(frozen=True)
class Attention:
    """One form of attention, on one device. `rope` is the width of MLA's second part of a key."""

    limits: Limits
    itemsize: int
    heads: int
    kv_heads: int
    dim: int
    scale: float
    rope: int = 0
    keys_are_values: bool = False
    window: int | None = None
    is_chunked: bool = False
    cap: float | None = None

    @cached_property
    def _tiles(self) -> dict[tuple[bool, bool], Tile]:
        """Has the tiles that fit, by whether they are tall and whether the step has a tree mask."""
        kinds = [(is_tall, has_tree) for is_tall in (False, True) for has_tree in (False, True)]
        return {kind: tile for kind in kinds if (tile := self._first_that_fits(*kind))}

    @property
    def fits(self) -> bool:
        """Says whether the device's shared memory holds a tile for every kind of step."""
        return len(self._tiles) == 4

    def _first_that_fits(self, is_tall: bool, has_tree: bool) -> Tile | None:
        width = padded(self.dim, 16)
        key = width + (padded(self.rope, 16) if self.rope else 0)
        loaded = key + (0 if self.keys_are_values else width)
        # The registers hold a float32 result for each row and channel.
        rows = max(16, min(256, 32768 // width) // self.itemsize)
        rows = rows if is_tall else min(rows, padded(self.heads // self.kv_heads, 16))
        while rows >= 16:
            steps = [(64, 5), (64, 3), (32, 5), (32, 3), *[(16, 3), (16, 1)] * (rows == 16)]
            for columns, stages in steps:
                # Keys wait for the table's entries, so they get half of the stages. A product of 64 rows may
                # run in the background, and then keeps one more. A shorter one stores its scores instead.
                ahead = max((stages - 1) // 2, 1)
                held = rows * key + (ahead + (rows >= 64)) * columns * loaded + (rows < 64) * rows * columns
                of_tree = has_tree * ahead * rows * columns * 4
                if held * self.itemsize + of_tree + 2048 <= self.limits.shared_memory:
                    return Tile(rows, columns, width, 8 if rows * max(width, 128) > 8192 else 4, stages)
            rows //= 2
        return None

    def _work(self, batch: Batch, is_sparse: bool) -> Iterator[_Work]:
        group, has_tree = self.heads // self.kv_heads, batch.tree_mask is not None
        short, tall = (self._tiles[kind, has_tree].rows for kind in (False, True))

        def is_tall(new: int) -> bool:
            return new > 1 and new * group > _MOST_SHORT_TILES * short

        if is_sparse or batch.is_decode:
            yield _Work(False, len(batch.slots) * cdiv(group, short))
            return
        # Decodes beside a prefill get a launch of their own, with short tiles and split contexts.
        if (key := (_Work, group, short, tall)) not in batch.memo:
            found: dict[bool, list[tuple[int, int]]] = {}
            for sequence, new in enumerate(batch.query_lens):
                firsts = range(0, new * group, tall if is_tall(new) else short)
                # The last rows see the most keys, so they start first.
                found.setdefault(is_tall(new), []).extend((sequence, first) for first in reversed(firsts))
            batch.memo[key] = [
                _Work(kind, len(tiles), upload(tiles, batch.slots.device, torch.int32))
                for kind, tiles in found.items()
            ]
        yield from batch.memo[key]

    def __call__(
        self, query: Tensor, keys: Tensor, values: Tensor | None, batch: Batch, *,
        rope: tuple[Tensor, Tensor] | None = None, chosen: Tensor | None = None,
        sinks: Tensor | None = None, slopes: Tensor | None = None, steps: Packed | None = None,
    ) -> Tensor:  # fmt: skip
        """`rope` is the queries' second part and its cache, and `steps` are those of an int8 cache."""
        out = query.new_empty(query.shape)
        if not batch:
            return out
        if not batch.is_decode:
            refuse_capture("attention over a prompt takes its tiles from the host")
        query, table, layout = dense(query), dense(batch.block_table), self.limits.cache_layout
        rope_query, rope_keys = (dense(rope[0]), rope[1]) if rope and self.rope else (None, None)
        longest, owners = longest_context(batch, keys.shape[1]), None
        if chosen is not None:
            chosen, owners = dense(chosen), None if batch.is_decode else batch.device_rows
            longest = min(longest, chosen.shape[1])
        skips = _skips(batch)
        given = sinks, slopes, *(steps[:2] if steps else (None, None))
        extras = [None if each is None else each.contiguous() for each in given]
        is_plain = not self.window and chosen is None and skips is None and slopes is None
        for work in self._work(batch, chosen is not None):
            tile, programs = self._tiles[work.is_tall, skips is not None], work.programs * self.kv_heads
            useful = min(longest, self.window or longest) // _SHORTEST_SPLIT
            splits = max(1, min(cdiv(2 * self.limits.cores, programs), useful, _MOST_SPLITS))
            rows = programs * tile.rows
            parts: list[Tensor | None] = [None, None, None]
            if splits > 1:
                sums = query.new_empty(rows, splits, dtype=torch.float32)
                parts = [
                    sums.new_empty(rows, splits, self.dim),
                    sums,
                    sums.new_empty(rows, dtype=torch.int64),
                ]
            attend[programs, splits](
                query, rope_query, keys, values, rope_keys, out, *parts,
                table, None if work.tiles is None else batch.device_query_starts, batch.device_kv_lens,
                work.tiles, owners, chosen, skips, *extras,
                table.stride(0), 0 if chosen is None else chosen.stride(0), longest,
                0 if skips is None else skips.shape[1] - 1,
                *query.stride()[:2], *(query if rope_query is None else rope_query).stride()[:2],
                *((keys if cache is None else cache).stride(0) for cache in (keys, values, rope_keys)),
                float(self.scale), self.kv_heads, self.heads // self.kv_heads, self.dim, self.rope,
                keys.shape[1], run_of(keys, layout), 0 if rope_keys is None else run_of(rope_keys, layout),
                self.window or None, self.is_chunked, float(self.cap) if self.cap else None,
                work.is_tall and is_plain, *tile[:3], padded(self.rope, 16),
                num_warps=tile.warps, num_stages=tile.stages,
            )  # fmt: skip
            if splits > 1:
                width = min(tile.depth, 128)
                merge[rows, cdiv(self.dim, width)](*parts, out, splits, self.dim, _MOST_SPLITS, width)
        return out
