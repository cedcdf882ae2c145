"""Seeded inputs for the ops' conformance cases, with the strides and scattered blocks of a real engine."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from dlpatch.kernels import state
from dlpatch.kernels.batch import Batch
from dlpatch.kernels.limits import Limits

__all__ = ["Inputs"]

# The (cached, new) tokens of each sequence, for every kind of step.
_STEPS = {
    "decode": [(0, 1), (15, 1), (16, 1), (127, 1), (128, 1), (300, 1)],
    "prefill": [(0, 37), (0, 1), (0, 130), (0, 16)],
    "prefill over history": [(133, 41)],
    "long prefill": [(0, 290)],
    "prefill beside decode": [(40, 1), (0, 19), (129, 1)],
    "mixed": [(5, 1), (130, 7), (0, 20), (16, 16), (64, 1)],
    "empty": [],
}


class Inputs:
    """Makes tensors and batches on the host, the same ones on every run."""

    def __init__(self, dtype: torch.dtype, limits: Limits) -> None:
        self.dtype = dtype
        self.limits = limits
        self._generator = torch.Generator().manual_seed(0)

    def normal(self, *shape: int, scale: float = 1.0, dtype: torch.dtype | None = None) -> Tensor:
        return (torch.randn(shape, generator=self._generator) * scale).to(dtype or self.dtype)

    def integers(self, low: int, high: int, *shape: int, dtype: torch.dtype) -> Tensor:
        return torch.randint(low, high + 1, shape, generator=self._generator).to(dtype)

    def shuffled(self, rows: int, count: int) -> Tensor:
        """Returns rows that each hold 0 to count - 1, in a random order."""
        return torch.rand(rows, count, generator=self._generator).argsort(-1)

    def fused(self, tokens: int, heads: Sequence[int], dim: int) -> list[Tensor]:
        """Returns [tokens, heads, dim] views into one projection."""
        return list(self.normal(tokens, sum(heads), dim).split_with_sizes(list(heads), 1))

    def batch(self, lengths: Sequence[tuple[int, int]], block_size: int) -> Batch:
        """Returns sequences of (cached, new) tokens on scattered blocks. Unused table entries are 0."""
        counts = [-(-(cached + new) // block_size) for cached, new in lengths]
        owned = (self.shuffled(1, sum(counts))[0] + 1).split_with_sizes(counts)
        table = torch.zeros(len(lengths), max(counts, default=0) + 1, dtype=torch.int32)
        slots = [torch.zeros(0, dtype=torch.int32)]
        for row, blocks, (cached, new) in zip(table, owned, lengths, strict=True):
            row[: len(blocks)] = blocks
            slots.append(_slots_of(row, cached, cached + new, block_size))
        return Batch([new for _, new in lengths], [sum(pair) for pair in lengths], table, torch.cat(slots))

    def batches(self, variant: int) -> Iterator[tuple[Batch, int, str]]:
        """Yields each kind of step that the limits allow, with its block size and a label.

        `variant` changes which block size goes with which kind.
        """
        block_sizes = self.limits.block_sizes or (16, 1, 128, 5)
        for index, (kind, lengths) in enumerate(_STEPS.items(), variant):
            block_size = block_sizes[index % len(block_sizes)]
            batch = self.batch(lengths, block_size)
            if not (batch.mixes_cached_prefill and self.limits.cached_prefill_runs_alone):
                yield batch, block_size, f"{kind}, blocks of {block_size}"

    def cache(self, batch: Batch, block_size: int, heads: int, dim: int, new: Tensor | None = None) -> Tensor:
        """Returns a cache of random tokens, with `new` at the batch's slots and 100 in unused slots."""
        blocks = sum(-(-length // block_size) for length in batch.kv_lens) + 2
        result = torch.full((blocks, block_size, heads, dim), 100, dtype=self.dtype)
        layout = self.limits.cache_layout
        for row, length in zip(batch.block_table, batch.kv_lens, strict=True):
            state.write(
                result, self.normal(length, heads, dim), _slots_of(row, 0, length, block_size), layout
            )
        if new is not None:
            state.write(result, new, batch.slots, layout)
        return result


def _slots_of(blocks: Tensor, start: int, stop: int, block_size: int) -> Tensor:
    positions = torch.arange(start, stop)
    return (blocks[positions // block_size] * block_size + positions % block_size).int()
