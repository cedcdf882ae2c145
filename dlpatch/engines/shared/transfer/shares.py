"""Which values of a region two ranks have in common, when their nodes have different numbers of ranks."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

__all__ = ["Form", "Overlap", "Rank", "overlaps", "sources"]


class Form(NamedTuple):
    """A block of a region on one rank: the axes before the split one, its segments, and those after it."""

    dtype: str
    outer: tuple[int, ...]
    segments: tuple[int, ...]
    inner: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.dtype}{[*self.outer, sum(self.segments), *self.inner]}"

    def matches(self, other: Form) -> bool:
        """Tells whether the two differ only in how much of the split axis they hold."""
        return len(self.segments) == len(other.segments) and self._replace(segments=other.segments) == other


class Rank(NamedTuple):
    """A place in a tensor-parallel group."""

    number: int
    of: int


class Overlap(NamedTuple):
    """The same `width` indices of the split axis begin at `ours` here, and at `theirs` on the other rank."""

    ours: int
    theirs: int
    width: int


def sources(ours: Rank, their_ranks: int) -> range:
    """Returns the other node's ranks that together hold all that this rank needs."""
    return range(ours.number * their_ranks // ours.of, -(-(ours.number + 1) * their_ranks // ours.of))


def overlaps(our_form: Form, ours: Rank, their_form: Form, theirs: Rank) -> Iterator[Overlap]:
    our_offset = their_offset = 0
    for our_width, their_width in zip(our_form.segments, their_form.segments, strict=True):
        # A node with more ranks than heads repeats each head, so the smaller sum is the true one.
        total = min(our_width * ours.of, their_width * theirs.of)
        our_start, their_start = _start(ours, our_width, total), _start(theirs, their_width, total)
        if our_width == their_width and ours.of != theirs.of:
            our_start = their_start
        start, stop = max(our_start, their_start), min(our_start + our_width, their_start + their_width)
        if start < stop:
            yield Overlap(our_offset + start - our_start, their_offset + start - their_start, stop - start)
        our_offset, their_offset = our_offset + our_width, their_offset + their_width


def _start(rank: Rank, width: int, total: int) -> int:
    return rank.number * (total // width) // rank.of * width
