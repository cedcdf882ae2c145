"""The record of what ran on the reference, or eagerly, instead of on the vendor's fast path."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from dlpatch.env import logger

__all__ = [
    "GRAPH",
    "LAYER",
    "Fallback",
    "diverted",
    "listeners",
    "one_line",
    "record",
    "record_engine_code",
    "record_triton",
    "recorded",
]

#: Stands for the op when a model's decode steps could not be captured.
GRAPH = "decode_graph"
#: Stands for the op when a layer of the engine has none.
LAYER = "layer"
_LONGEST_ERROR = 400


class Fallback(NamedTuple):
    """An op that left the fast path, and why."""

    op: str
    reason: str


_recorded: dict[Fallback, None] = {}
_diversions: list[list[str]] = []
#: Called after each new record.
listeners: list[Callable[[], None]] = []


def record(op: str, reason: str, level: int = logging.WARNING, summary: str = "") -> None:
    """Notes a fallback, and logs it the first time. `summary` begins the line, unless the reference runs."""
    if _diversions:
        _diversions[-1].append(reason)
        return
    fallback = Fallback(op, reason)
    if fallback in _recorded:
        return
    _recorded[fallback] = None
    summary = summary or ("decode runs eagerly" if op == GRAPH else f"{op} runs the reference")
    logger.log(level, "%s: %s", summary, reason)
    for listener in listeners:
        listener()


def record_engine_code(op: str, reason: str) -> None:
    """Notes a layer that runs neither a kernel nor the reference, but the engine's own code."""
    # A layer without an op is no surprise. One that misses its op is.
    level = logging.INFO if op == LAYER else logging.WARNING
    record(op, f"{reason}, so it runs the engine's own code", level, "a layer has no kernel")


def record_triton(op: str, reason: str) -> None:
    """Notes a layer that the vendor's own kernel cannot serve, and the Triton tier does."""
    record(op, f"{reason}, so it runs the Triton kernel", logging.INFO, f"{op} misses the vendor's kernel")


def one_line(error: BaseException) -> str:
    """Returns an error as a reason. A device's errors run to pages, and seldom say why in the first line."""
    text = " ".join(str(error).split()) or type(error).__name__
    return text if len(text) <= _LONGEST_ERROR else f"{text[:_LONGEST_ERROR]}..."


def recorded() -> list[Fallback]:
    """Returns this process's fallbacks, in order."""
    return list(_recorded)


@contextmanager
def diverted() -> Iterator[list[str]]:
    """Collects the block's reasons instead of recording them, for checks that provoke fallbacks."""
    _diversions.append([])
    try:
        yield _diversions[-1]
    finally:
        _diversions.pop()
