"""Counters that another process can read, even after this one was killed."""

from __future__ import annotations

import itertools
import mmap
import os
import struct
import tempfile
import threading
from collections import Counter
from pathlib import Path

from dlpatch.env import logger

__all__ = ["AI_CPU", "EARLY_UPDATES", "GRAPH_REPLAYS", "WAITS", "Counts", "read_counts", "read_traces"]

#: How often the host waited for the device. Each place has a counter too: "wait at FILE:LINE".
WAITS = "waits"
GRAPH_REPLAYS = "graph replays"
#: Updates that came before their replay. A card takes them, but idles while the host makes them.
EARLY_UPDATES = "graph updates before their replay"
#: How many ops were given to the AI CPU. Each place has a counter too: "OP on the AI CPU at FILE:LINE".
AI_CPU = "ops on the AI CPU"

_RECORD = struct.Struct("=q248s")
_CAPACITY = 1024
#: A trace is a ring of the latest ops, each with its number.
_TRACED = struct.Struct("=q56s")


class Counts:
    def __init__(self, folder: Path | None) -> None:
        self.totals: Counter[str] = Counter()
        self._folder = folder
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self.totals.clear()
        self._lock = threading.Lock()
        self._file: mmap.mmap | None = None
        self._offsets: dict[str, int] = {}
        self._trace: mmap.mmap | None = None
        self._numbers = itertools.count(1)

    def add_op(self, name: str) -> None:
        if name not in self.totals:
            logger.debug("simulator: first use of %s", name)
        self.add(name)
        self.trace(name)

    def trace(self, op: str) -> None:
        """Notes that the device has run an op."""
        if self._folder is not None:
            self._trace = self._trace or _mapped(self._folder, ".trace", _CAPACITY * _TRACED.size)
            number = next(self._numbers)
            offset = number % _CAPACITY * _TRACED.size
            self._trace[offset : offset + _TRACED.size] = _TRACED.pack(number, op.encode())

    def add(self, name: str, amount: int = 1) -> None:
        with self._lock:
            self.totals[name] += amount
            if self._folder is not None:
                self._publish(name, self._folder)

    def _publish(self, name: str, folder: Path) -> None:
        if self._file is None:
            self._file = _mapped(folder, ".counts", _CAPACITY * _RECORD.size)
        offset = self._offsets.setdefault(name, len(self._offsets) * _RECORD.size)
        if offset == len(self._file):
            self._file.resize(2 * offset)
        # Not pack_into, which first clears the record while a reader may look.
        self._file[offset : offset + _RECORD.size] = _RECORD.pack(self.totals[name], name.encode())


def _mapped(folder: Path, suffix: str, size: int) -> mmap.mmap:
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=folder, suffix=suffix, delete=False) as file:
        file.truncate(size)
        return mmap.mmap(file.fileno(), 0)


def read_traces(folder: str | os.PathLike[str]) -> list[list[str]]:
    """Returns the latest ops of each process that ran with the option `counts=folder`, in order."""
    rings = (sorted(_TRACED.iter_unpack(path.read_bytes())) for path in Path(folder).glob("*.trace"))
    return [[op.rstrip(b"\0").decode() for number, op in ring if number] for ring in rings]


def read_counts(folder: str | os.PathLike[str]) -> Counter[str]:
    """Returns the sums over every process that ran with the option `counts=folder`."""
    totals: Counter[str] = Counter()
    for path in Path(folder).glob("*.counts"):
        for count, name in _RECORD.iter_unpack(path.read_bytes()):
            if count:
                totals[name.rstrip(b"\0").decode(errors="replace")] += count
    return totals
