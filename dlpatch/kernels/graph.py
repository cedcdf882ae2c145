"""Capture and replay, the same for every vendor."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from torch import Tensor

from dlpatch.kernels.batch import Batch

_refusals: ContextVar[list[str] | None] = ContextVar("refusals", default=None)


class CannotCapture(Exception):
    """A step holds something that a graph cannot record. The model then runs eagerly, and says why."""


class Graph(ABC):
    """One decode step at one batch size. The step has run eagerly once before it is captured."""

    @abstractmethod
    def capture(self, step: Callable[[], Tensor], batch: Batch) -> Tensor:
        """Records `step`, with or without running it, and returns the tensor that each replay fills.

        Raises `CannotCapture` if it cannot, leaving the device usable.
        """

    @abstractmethod
    def replay(self, batch: Batch) -> None:
        """Runs the step again. `batch` is the captured object, with new `kv_lens` and tensor contents."""


def refuse_capture(reason: str) -> None:
    """Called by code that a replay would get wrong, each time it runs."""
    refusals = _refusals.get()
    if refusals is not None:
        refusals.append(reason)


@contextmanager
def capture_refusals() -> Iterator[list[str]]:
    """Collects the reasons given to `refuse_capture` inside the block."""
    refusals: list[str] = []
    token = _refusals.set(refusals)
    try:
        yield refusals
    finally:
        _refusals.reset(token)
