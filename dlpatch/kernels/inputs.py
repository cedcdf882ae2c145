"""Seeded inputs for the ops' conformance cases, with the strides and scattered blocks of a real engine."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from dlpatch.kernels import state
from dlpatch.kernels.batch import Batch
from dlpatch.kernels.limits import CacheLayout, Limits

__all__ = ["TRIAL_TOKENS", "Inputs"]

TRIAL_TOKENS = 9
# The most weights in one call of a trial.
_TRIAL_VALUES = 1 << 24
# A prime, so that no two rows of a repeated matrix are alike.
_PERIOD = 65521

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
# The same for drafts that form a tree, with the mask's width. Each row of a decode is a tree's last draft.
_TREE_STEPS = {
    "trees of drafts": ([(0, 6), (13, 8), (40, 1), (125, 8)], 8),
    "a wide tree of drafts": ([(30, 70)], 70),
    "a draft a row": ([(0, 1), (3, 1), (17, 1), (129, 1), (300, 1)], 6),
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

    def weights(self, *shape: int, high: int | None = None, dtype: torch.dtype | None = None) -> Tensor:
        """Returns a matrix that keeps the size of its inputs, or else integers from 0 to `high`.

        It repeats a run of values, because drawing millions of them would take most of a trial's time.
        """
        count = math.prod(shape)
        if high is None:
            run = self.normal(min(count, _PERIOD), scale=shape[-1] ** -0.5)
        else:
            run = self.integers(0, high, min(count, _PERIOD), dtype=dtype or torch.uint8)
        return run.repeat(-(-count // _PERIOD))[:count].view(shape)

    @staticmethod
    def affordable(sizes: Sequence[int], steps: Sequence[int]) -> Iterator[tuple[int, ...]]:
        """Yields the sizes of a weight, if a trial can afford it. Else each is kept once, as others shrink.

        A size that shrinks becomes a multiple of its step.
        """
        found = {}
        for kept in range(len(sizes)):
            shrunk = list(sizes)
            while math.prod(shrunk) > _TRIAL_VALUES:
                axes = [axis for axis, size in enumerate(shrunk) if axis != kept and size >= 2 * steps[axis]]
                if not axes:
                    break
                axis = max(axes, key=lambda axis: shrunk[axis] // steps[axis])
                shrunk[axis] = shrunk[axis] // 2 // steps[axis] * steps[axis]
            found[tuple(shrunk)] = True
        yield from found

    def trial_batches(self, window: int | None = None) -> Iterator[tuple[Batch, int, str]]:
        """Yields a prefill, one that reads the cache, and a decode, with the block size and a label.

        No length is round. With a window that a trial can afford, one sequence of the decode outgrows it.
        """
        block_size = self.limits.block_size(16)
        longest = window + 21 if window and window <= 4096 else 150
        steps = {"prefill": [(0, 19), (0, 6)], "prefill over history": [(131, 5)]}
        for label, lengths in (steps | {"decode": [(2, 1), (longest, 1), (37, 1)]}).items():
            yield self.batch(lengths, block_size), block_size, label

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

    def tree_batches(self, variant: int) -> Iterator[tuple[Batch, int, str]]:
        """Yields the steps that have a `tree_mask`, like `batches`."""
        block_sizes = self.limits.block_sizes or (16, 1, 128, 5)
        for index, (kind, (lengths, width)) in enumerate(_TREE_STEPS.items(), variant):
            block_size = block_sizes[index % len(block_sizes)]
            batch = self.tree_batch(lengths, block_size, width)
            if not (batch.mixes_cached_prefill and self.limits.cached_prefill_runs_alone):
                yield batch, block_size, f"{kind}, blocks of {block_size}"

    def tree_batch(self, lengths: Sequence[tuple[int, int]], block_size: int, width: int) -> Batch:
        """Returns a `batch` in which the last `width` tokens of each sequence form a random tree."""
        masks = [self._tree(min(cached + new, width), width)[-new:] for cached, new in lengths]
        return self.batch(lengths, block_size).replace(tree_mask=torch.cat(masks))

    def _tree(self, nodes: int, width: int) -> Tensor:
        """Returns the mask of a random tree, in which each node sees only its ancestors."""
        mask = torch.zeros(nodes, width, dtype=torch.bool)
        for node in range(1, nodes):
            back = int(self.integers(1, min(node, 4), dtype=torch.int64))
            mask[node, 1:back], mask[node, back:] = True, mask[node - back, : width - back]
        return mask

    def cache(self, batch: Batch, block_size: int, heads: int, dim: int, new: Tensor | None = None) -> Tensor:
        """Returns a cache of random tokens, with `new` at the batch's slots and 100 in unused slots."""
        tokens, layout = [self.normal(n, heads, dim) for n in batch.kv_lens], self.limits.cache_layout
        result = self.holding(batch, block_size, torch.cat([self.normal(0, heads, dim), *tokens]), layout)
        if new is not None:
            state.write(result, new, batch.slots, layout)
        return result

    @staticmethod
    def holding(batch: Batch, block_size: int, tokens: Tensor, layout: CacheLayout) -> Tensor:
        """Returns a cache of `tokens`, which are the sequences' end to end, and with 100 in unused slots."""
        blocks = sum(-(-length // block_size) for length in batch.kv_lens) + 2
        result = tokens.new_full((blocks, block_size, *tokens.shape[1:]), 100)
        for row, own in zip(batch.block_table, tokens.split_with_sizes(list(batch.kv_lens)), strict=True):
            state.write(result, own, _slots_of(row, 0, len(own), block_size), layout)
        return result


def _slots_of(blocks: Tensor, start: int, stop: int, block_size: int) -> Tensor:
    positions = torch.arange(start, stop)
    return (blocks[positions // block_size] * block_size + positions % block_size).int()
