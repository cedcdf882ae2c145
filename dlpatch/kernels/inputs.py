"""Seeded inputs that are as awkward as an engine's."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from dlpatch.kernels.batch import Batch
from dlpatch.kernels.limits import Limits
from dlpatch.kernels.ops import cache


class Inputs:
    def __init__(self, dtype: torch.dtype, limits: Limits) -> None:
        self.dtype = dtype
        self.limits = limits
        self._generator = torch.Generator().manual_seed(0)

    def normal(self, *shape: int, scale: float = 1.0, dtype: torch.dtype | None = None) -> Tensor:
        return (torch.randn(shape, generator=self._generator) * scale).to(dtype or self.dtype)

    def integers(self, low: int, high: int, *shape: int, dtype: torch.dtype) -> Tensor:
        return torch.randint(low, high + 1, shape, generator=self._generator).to(dtype)

    def shuffled(self, rows: int, count: int) -> Tensor:
        """Each row holds 0 to count - 1 in its own order."""
        return torch.rand(rows, count, generator=self._generator).argsort(-1)

    def fused(self, tokens: int, heads: Sequence[int], dim: int) -> list[Tensor]:
        """[tokens, heads, dim] views into one projection."""
        return list(self.normal(tokens, sum(heads), dim).split_with_sizes(list(heads), 1))

    def batch(self, lengths: Sequence[tuple[int, int]], block_size: int) -> Batch:
        """Sequences of (history, new) tokens on scattered blocks. Unused table entries name block 0."""
        counts = [-(-(history + new) // block_size) for history, new in lengths]
        owned = (self.shuffled(1, sum(counts))[0] + 1).split_with_sizes(counts)
        table = torch.zeros(len(lengths), max(counts, default=0) + 1, dtype=torch.int32)
        slots = [torch.zeros(0, dtype=torch.int32)]
        for row, blocks, (history, new) in zip(table, owned, lengths, strict=True):
            row[: len(blocks)] = blocks
            slots.append(slots_of(row, history, history + new, block_size))
        return Batch([new for _, new in lengths], [sum(pair) for pair in lengths], table, torch.cat(slots))

    def cache(self, batch: Batch, block_size: int, heads: int, dim: int, new: Tensor | None = None) -> Tensor:
        """Random history, then `new` at the batch's slots. Every other slot holds large stale values."""
        blocks = sum(-(-length // block_size) for length in batch.kv_lens) + 2
        result = torch.full((blocks, block_size, heads, dim), 100, dtype=self.dtype)
        layout = self.limits.cache_layout
        for row, length in zip(batch.block_table, batch.kv_lens, strict=True):
            cache.write(result, self.normal(length, heads, dim), slots_of(row, 0, length, block_size), layout)
        if new is not None:
            cache.write(result, new, batch.slots, layout)
        return result


def slots_of(blocks: Tensor, start: int, stop: int, block_size: int) -> Tensor:
    positions = torch.arange(start, stop)
    return (blocks[positions // block_size] * block_size + positions % block_size).int()
