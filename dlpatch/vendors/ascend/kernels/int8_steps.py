"""Cuts a step over an int8 cache into the parts that read it directly, and those that need a 16-bit copy."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from dlpatch.kernels.batch import Batch
from dlpatch.kernels.graph import refuse_capture
from dlpatch.kernels.transfer import upload
from dlpatch.vendors.ascend.kernels.attention_steps import visible_blocks

__all__ = ["Part", "parts_of"]

#: A sequence with up to this many new tokens, such as drafts to check, becomes a decode for each token.
_FEW_QUERIES = 8
#: Sequences share a copy until it holds this many tokens.
_COPIED_TOKENS = 32768


class Part(NamedTuple):
    #: Its rows of the step's queries.
    tokens: slice
    batch: Batch
    #: The blocks to copy, which `batch` then addresses. Without them, `batch` is a decode on the cache.
    blocks: Tensor | None = None


def parts_of(batch: Batch, block_size: int, window: int | None, reads_directly: bool) -> list[Part]:
    """Returns the parts of a step, in the order of its tokens."""
    if reads_directly and batch.is_decode:
        return [Part(slice(None), batch)]
    refuse_capture("attention copies the int8 cache, in shapes that follow the lengths")
    if (name := ("int8 parts", window, reads_directly)) not in batch.memo:
        parts = []
        runs = groupby(range(len(batch)), lambda i: reads_directly and batch.query_lens[i] <= _FEW_QUERIES)
        for is_direct, run in runs:
            if is_direct:
                parts.append(_decodes(batch, list(run)))
            else:
                parts += [
                    _copied(batch, group, block_size) for group in _groups(batch, run, block_size, window)
                ]
        batch.memo[name] = parts
    found: list[Part] = batch.memo[name]
    return found


def _decodes(batch: Batch, sequences: list[int]) -> Part:
    tokens = slice(batch.query_starts[sequences[0]], batch.query_starts[sequences[-1] + 1])
    owners = [index for index in sequences for _ in range(batch.query_lens[index])]
    totals = [batch.kv_lens[i] - back for i in sequences for back in reversed(range(batch.query_lens[i]))]
    table = batch.block_table.index_select(0, upload(owners, batch.slots.device, torch.int32))
    return Part(tokens, Batch([1] * len(owners), totals, table, batch.slots[tokens]))


def _groups(
    batch: Batch, sequences: Iterator[int], block_size: int, window: int | None
) -> Iterator[dict[int, slice]]:
    """Yields neighbouring sequences, each with the columns of the table that it sees."""
    group: dict[int, slice] = {}
    size = 0
    for index in sequences:
        columns = visible_blocks(batch.query_lens[index], batch.kv_lens[index], window, block_size)
        own = (columns.stop - columns.start) * block_size
        if group and size + own > _COPIED_TOKENS:
            yield group
            group, size = {}, 0
        group[index], size = columns, size + own
    yield group


def _copied(batch: Batch, group: dict[int, slice], block_size: int) -> Part:
    width = max(columns.stop - columns.start for columns in group.values())
    places: list[int] = []
    table: list[int] = []
    slots: list[int] = []
    totals = []
    for index, columns in group.items():
        first, count = len(places), columns.stop - columns.start
        start = index * batch.block_table.shape[1]
        places += range(start + columns.start, start + columns.stop)
        table += [*range(first, first + count), *[0] * (width - count)]
        totals.append(batch.kv_lens[index] - columns.start * block_size)
        end = first * block_size + totals[-1]
        slots += range(end - batch.query_lens[index], end)
    chosen, rows, written = (upload(x, batch.slots.device, torch.int32) for x in (places, table, slots))
    return Part(
        slice(batch.query_starts[min(group)], batch.query_starts[max(group) + 1]),
        Batch([batch.query_lens[index] for index in group], totals, rows.view(-1, width), written),
        batch.block_table.flatten().index_select(0, chosen),
    )
