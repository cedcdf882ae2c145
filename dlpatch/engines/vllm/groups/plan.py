"""Chooses the groups and their block sizes. It does not import vLLM.

vLLM gives each block id to one group at a time, so the groups may lie in the same memory. But every cache and
state must be contiguous. So memory is a set of pools with a row for each id, and tensors of different groups
share a pool if their rows are of the same size. A good plan makes rows alike, and groups equally wide.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import product
from operator import or_

__all__ = ["Kind", "Share", "block_bytes", "plan_groups"]

# Each group has a block table, which every step fills.
_MOST_GROUPS = 8
_COST_OF_A_GROUP = 1.02
# The length of the sequence whose memory a plan makes smallest.
_USUAL_CONTEXT = 16384


@dataclass(frozen=True)
class Kind:
    """The layers that could share one block table."""

    #: For each layer, the bytes that a token takes in each of its caches, or a slot in each of its states.
    layers: Mapping[str, Sequence[int]]
    #: How many tokens stay, if not all.
    window: int | None = None
    #: How many slots of a recurrent state a sequence holds. 0 for a paged cache.
    slots: int = 0

    def blocks(self, context: int, block_size: int) -> int:
        kept = min(context, self.window + block_size) if self.window else context
        return self.slots or -(-kept // block_size)

    def rows(self, names: Iterable[str], block_size: int) -> list[int]:
        return [size * (1 if self.slots else block_size) for name in names for size in self.layers[name]]


@dataclass(frozen=True)
class Share:
    """How the layers of one kind are shared out."""

    block_size: int
    groups: list[list[str]]


def block_bytes(groups: Iterable[Iterable[int]]) -> int:
    """Returns what an id takes in all pools, given the bytes of the rows of each group's tensors."""
    pools: Counter[int] = reduce(or_, map(Counter, groups), Counter())
    return sum(size * count for size, count in pools.items())


def plan_groups(kinds: Sequence[Kind], block_size: int, context: int) -> list[Share]:
    """Returns a share for each kind. Every block size is a multiple of `block_size`."""
    context = min(context, _USUAL_CONTEXT)

    def cost(shares: Sequence[Share]) -> float:
        groups = [
            (kind, names, s.block_size) for kind, s in zip(kinds, shares, strict=True) for names in s.groups
        ]
        blocks = sum(kind.blocks(context, size) for kind, _, size in groups)
        memory = blocks * block_bytes(kind.rows(names, size) for kind, names, size in groups)
        # A prefix is found only by whole blocks, so long ones cost work.
        return memory * _COST_OF_A_GROUP ** len(groups) * (1 + max(s.block_size for s in shares) / context)

    return min(_candidates(kinds, block_size, context // 2), key=cost)


def _candidates(kinds: Sequence[Kind], block_size: int, longest: int) -> Iterator[list[Share]]:
    widest = [max(kind.rows(kind.layers, block_size)) for kind in kinds]
    most = max(1, _MOST_GROUPS - len(kinds) + 1) if len(kinds) > 1 else 1
    # Where equal rows need too long a block, a part of that wastes less than the smallest.
    for row in sorted({0, *(size >> halvings for size in widest for halvings in range(4))}):
        sizes = [block_size * max(1, min(row // own, longest // block_size)) for own in widest]
        # A state is kept where the smallest block of tokens ends.
        least = min(
            (size for size, kind in zip(sizes, kinds, strict=True) if not kind.slots), default=block_size
        )
        for counts in product(*(range(1, min(most, len(kind.layers)) + 1) for kind in kinds)):
            if sum(counts) <= max(_MOST_GROUPS, len(kinds)):
                yield [
                    Share(least if kind.slots else size, _dealt(kind, count))
                    for kind, size, count in zip(kinds, sizes, counts, strict=True)
                ]


def _dealt(kind: Kind, count: int) -> list[list[str]]:
    """Deals out the layers in turn, so that each group gets as many of each size, in every pipeline stage."""
    names = sorted(kind.layers, key=lambda name: tuple(kind.layers[name]))
    return [names[first::count] for first in range(count)]
