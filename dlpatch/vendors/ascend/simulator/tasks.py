"""Runs the device's work at once, or records it while a graph is captured or updated."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from dlpatch.errors import SimulatorError
from dlpatch.vendors.ascend.simulator.counts import GRAPH_REPLAYS, Counts

__all__ = ["Tasks"]

Task = Callable[[], object]


@dataclass
class _Group:
    """Tasks that can be issued again with other host arguments."""

    tasks: list[Task] = field(default_factory=list)

    def __call__(self) -> None:
        for task in self.tasks:
            task()


class _Thread(threading.local):
    #: Where launches go instead of running.
    recording: list[Task] | None = None
    graph = 0


class Tasks:
    def __init__(self, counts: Counts) -> None:
        self._counts = counts
        self._thread = _Thread()
        self._graphs: dict[int, list[Task]] = {}
        self._groups: dict[int, _Group] = {}
        self._groups_of: dict[int, list[int]] = {}

    @property
    def are_recorded(self) -> bool:
        return self._thread.recording is not None

    def launch(self, task: Task) -> None:
        recording = self._thread.recording
        if recording is None:
            task()
        else:
            recording.append(task)

    def handlers(self) -> dict[str, Callable[..., None]]:
        return {
            "capture_begin": self._capture_begin,
            "capture_end": self._stop_recording,
            "group_begin": self._group_begin,
            "group_end": self._group_end,
            "update_begin": self._update_begin,
            "update_end": self._stop_recording,
            "replay": self._replay,
            "destroy": self._destroy,
        }

    def _capture_begin(self, graph: int) -> None:
        self._thread.graph = graph
        self._thread.recording = self._graphs[graph] = []
        self._groups_of[graph] = []

    def _stop_recording(self) -> None:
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
        self._thread.recording = self._groups[handle].tasks = []

    def _replay(self, graph: int) -> None:
        self._counts.add(GRAPH_REPLAYS)
        with torch.no_grad(), torch._C.DisableTorchFunction():
            for task in self._graphs[graph]:
                task()

    def _destroy(self, graph: int) -> None:
        self._graphs.pop(graph, None)
        for handle in self._groups_of.pop(graph, ()):
            del self._groups[handle]
