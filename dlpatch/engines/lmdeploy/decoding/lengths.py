"""The lengths of a step with drafts. Only the device knows how many it accepts, so a step waits for that."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import Tensor

from dlpatch.engines.lmdeploy.runner.lengths import CountedLengths
from dlpatch.engines.shared.context import Context
from dlpatch.engines.shared.cuda import new_event

__all__ = ["AcceptedDrafts", "DraftedLengths"]


@dataclass
class DraftedLengths(CountedLengths):
    """Follows the passes of one step: the model's, the drafter's over the same tokens, and its later ones."""

    #: The drafter's part of a chunk is a token off, and a prefill may wait for it.
    is_chunk: bool = False
    _passes: int = 0
    _rejected: Tensor | None = None
    _arrived: Any = None

    def take(self, sequences: int, tokens: int) -> tuple[list[int], list[int]] | None:
        self._passes += 1
        if sequences != len(self.kv_lens) or (self.is_chunk and self._passes > 1):
            return None
        if self._passes <= 2:
            return (self.query_lens, self.kv_lens) if tokens == sum(self.query_lens) else None
        new = tokens // sequences
        drafted = (self._passes - 2) * new
        return [new] * sequences, [n - r + drafted for n, r in zip(self.kv_lens, self.rejected, strict=True)]

    def note_miscounted(self, rows: Tensor) -> None:
        self.miscounted = rows if self.miscounted is None else self.miscounted | rows

    def download(self, context: Context, rejected: Tensor) -> None:
        """Starts to copy the number of each sequence's rejected drafts. The drafter's first pass hides it."""
        may_run_late = context.capabilities.streams and context.capabilities.pinned_memory
        self._rejected, self._arrived = rejected.to("cpu", non_blocking=may_run_late), new_event(context)
        self._arrived.record()

    @cached_property
    def rejected(self) -> list[int]:
        assert self._rejected is not None, "The step has not verified its drafts."
        self._arrived.synchronize()
        return self._rejected.tolist()


class AcceptedDrafts:
    """Adds the drafts that a worker has accepted to the scheduler's count, which has one token a step."""

    def __init__(self, drafts: int) -> None:
        self._drafts = drafts
        self._by_sequence: dict[int, int] = {}
        self._last_decode: tuple[Sequence[int], DraftedLengths] | None = None

    def prefill(self, sequences: Sequence[int], sent: CountedLengths, is_chunk: bool) -> DraftedLengths:
        self._settle()
        self._by_sequence |= dict.fromkeys(sequences, 0)
        return DraftedLengths(sent.query_lens, sent.kv_lens, is_chunk=is_chunk)

    def decode(self, sequences: Sequence[int], sent: CountedLengths) -> DraftedLengths:
        self._settle()
        # A sequence that misses a decode step has ended, or comes back with a prefill.
        self._by_sequence = {each: self._by_sequence.get(each, 0) for each in sequences}
        counts = zip(sent.kv_lens, self._by_sequence.values(), strict=True)
        totals = [total + accepted + self._drafts for total, accepted in counts]
        self._last_decode = sequences, DraftedLengths([1 + self._drafts] * len(totals), totals)
        return self._last_decode[1]

    def _settle(self) -> None:
        if self._last_decode:
            (sequences, lengths), self._last_decode = self._last_decode, None
            for each, rejected in zip(sequences, lengths.rejected, strict=True):
                self._by_sequence[each] += self._drafts - rejected
