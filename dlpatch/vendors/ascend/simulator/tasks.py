"""Sends each launch to its stream's queue, or to the graph that is being captured or updated."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable
from dataclasses import dataclass, field

from dlpatch.errors import SimulatorError
from dlpatch.vendors.ascend.simulator.counts import EARLY_UPDATES, GRAPH_REPLAYS, Counts
from dlpatch.vendors.ascend.simulator.streams import Streams, Task

__all__ = ["Tasks"]


@dataclass
class _Group:
    """Tasks that can be issued again with other host arguments."""

    tasks: list[Task] = field(default_factory=list)
    #: How many replays and updates the host has launched, and how many of those replays have run.
    replays: int = 0
    updates: int = 0
    runs: int = 0

    def __call__(self) -> None:
        self.runs += 1
        for task in self.tasks:
            task()

    def update(self, tasks: list[Task], earlier_replays: int) -> None:
        self.tasks = tasks
        if self.runs < earlier_replays:
            raise SimulatorError(
                "an update that overtakes an earlier replay of its graph, which would get the new lengths. "
                "The update's stream must wait for an event that follows that replay"
            )


class _Thread(threading.local):
    #: Where launches go instead of a queue.
    recording: list[Task] | None = None
    graph = 0
    updated_group = 0


class Tasks:
    def __init__(self, streams: Streams, counts: Counts) -> None:
        self._streams = streams
        self._counts = counts
        self._thread = _Thread()
        self._graphs: dict[int, list[Task]] = {}
        self._groups: dict[int, _Group] = {}
        self._groups_of: dict[int, list[int]] = {}

    @property
    def are_recorded(self) -> bool:
        return self._thread.recording is not None

    def launch(self, stream: int, *tasks: Task) -> None:
        recording = self._thread.recording
        if recording is None:
            self._streams.raise_failure()
            self._streams[stream].add(tasks)
        else:
            recording.extend(tasks)

    def handlers(self) -> dict[str, Callable[..., None]]:
        streams, launch = self._streams, self.launch
        return {
            "copy": self._copy,
            "await_stream": lambda stream, other, end: launch(stream, streams.await_stream(other, end)),
            "await_signal": lambda stream, signal: launch(stream, streams.await_signal(signal)),
            "set_signal": lambda stream, signal: launch(stream, streams.set_signal(signal)),
            "clear_signal": lambda stream, signal: launch(stream, streams.clear_signal(signal)),
            "capture_begin": self._capture_begin,
            "capture_end": self._capture_end,
            "group_begin": self._group_begin,
            "group_end": self._group_end,
            "update_begin": self._update_begin,
            "update_end": self._update_end,
            "replay": self._replay,
            "destroy": self._destroy,
        }

    def _copy(self, stream: int, target: int, source: int, size: int) -> None:
        self.launch(stream, lambda: ctypes.memmove(target, source, size))

    def _capture_begin(self, graph: int) -> None:
        self._thread.graph = graph
        self._thread.recording = self._graphs[graph] = []
        self._groups_of[graph] = []

    def _capture_end(self) -> None:
        self._thread.recording = None

    def _group_begin(self) -> None:
        self._thread.recording = []

    def _group_end(self, handle: int) -> None:
        thread = self._thread
        self._groups[handle] = _Group(thread.recording or [])
        self._groups_of[thread.graph].append(handle)
        thread.recording = self._graphs[thread.graph]
        thread.recording.append(self._groups[handle])

    def _update_begin(self, handle: int) -> None:
        if handle not in self._groups:
            raise SimulatorError("an update of a graph that no longer exists")
        self._thread.recording, self._thread.updated_group = [], handle

    def _update_end(self, stream: int) -> None:
        thread = self._thread
        group, tasks, thread.recording = self._groups[thread.updated_group], thread.recording or [], None
        if group.updates >= group.replays:
            self._counts.add(EARLY_UPDATES)
        earlier_replays = min(group.replays, group.updates)
        group.updates += 1
        self.launch(stream, lambda: group.update(tasks, earlier_replays))

    def _replay(self, stream: int, graph: int) -> None:
        self._counts.add(GRAPH_REPLAYS)
        for handle in self._groups_of[graph]:
            self._groups[handle].replays += 1
        self.launch(stream, *self._graphs[graph])

    def _destroy(self, graph: int) -> None:
        self._graphs.pop(graph, None)
        for handle in self._groups_of.pop(graph, ()):
            del self._groups[handle]
