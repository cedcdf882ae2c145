"""The lengths of a step's sequences, as the host knows them. lmdeploy keeps them on the device alone."""

from __future__ import annotations

from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

__all__ = ["CountedLengths", "counted"]


@dataclass
class CountedLengths:
    """What the scheduler has counted for the step that the worker runs."""

    query_lens: list[int]
    kv_lens: list[int]
    #: The rows for which the device holds another length. The sampler fails their requests.
    miscounted: Tensor | None = None

    def take(self, sequences: int, tokens: int) -> tuple[list[int], list[int]] | None:
        """Returns the lengths of the next forward pass, or None if it is only a part of this step."""
        if (sequences, tokens) != (len(self.query_lens), sum(self.query_lens)):
            return None
        lengths = self.query_lens, self.kv_lens
        # Before 0.12, the worker runs several decode steps for one message.
        self.query_lens, self.kv_lens = [1] * sequences, [length + 1 for length in self.kv_lens]
        return lengths

    def note_miscounted(self, rows: Tensor) -> None:
        self.miscounted = rows


#: None while the worker warms up, or runs a step that no scheduler made.
counted: ContextVar[CountedLengths | None] = ContextVar("counted", default=None)
