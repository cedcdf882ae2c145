"""The state that the parts of the simulator share in one process, and the host's waits for the device."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from types import FrameType

import torch
import torch_npu

from dlpatch.errors import SimulatorError
from dlpatch.vendors.ascend.simulator.counts import AI_CPU, WAITS, Counts
from dlpatch.vendors.ascend.simulator.peers import Communicator
from dlpatch.vendors.ascend.simulator.rules import Card
from dlpatch.vendors.ascend.simulator.runtime import Runtime
from dlpatch.vendors.ascend.simulator.settings import Settings
from dlpatch.vendors.ascend.simulator.streams import Streams, Task
from dlpatch.vendors.ascend.simulator.tasks import Tasks

__all__ = ["Machine"]

_NOT_THE_CALLER = tuple(
    os.path.dirname(file) + os.sep for file in (__file__, torch.__file__, torch_npu.__file__)
)


class Machine:
    def __init__(self, settings: Settings, runtime: Runtime, torch_npu_release: tuple[int, ...]) -> None:
        self.chip = settings.chip
        self.card = Card(settings.chip, settings.cann_release)
        self.runtime = runtime
        self.counts = Counts(settings.counts_folder)
        self.streams = Streams()
        self.tasks = Tasks(self.streams, self.counts)
        #: By the names that HCCL gives them.
        self.communicators: dict[str, Communicator] = {}
        self.refuses_mixed_batch = settings.refuse_mixed_batch
        if self.refuses_mixed_batch is None:
            self.refuses_mixed_batch = self.chip == "310P" or torch_npu_release < (2, 9)

    def launch(self, device: torch.device | None, task: Task) -> None:
        """Puts `task` into the current stream of `device`."""
        self.tasks.launch(_current_stream(device), task)

    def synchronise(self, device: torch.device | None, what: str) -> None:
        """Waits for the current stream of `device`, as torch_npu does before it hands data over."""
        if self.tasks.are_recorded:
            raise SimulatorError(f"a synchronisation during capture ({what})")
        stream = _current_stream(device)
        self._wait(stream, self.streams[stream].end)

    def count_ai_cpu(self, op: str) -> None:
        self.counts.add(AI_CPU)
        self.counts.add(f"{op} on the AI CPU at {_caller()}")

    def handlers(self) -> dict[str, Callable[..., None]]:
        return {"host_waits": self._wait, "host_waits_for_device": self._wait_for_device}

    def _wait(self, stream: int, position: int) -> None:
        self._count_wait()
        self.streams[stream].run_to(position)
        self.streams.raise_failure()

    def _wait_for_device(self, device: int) -> None:
        self._count_wait()
        self.streams.finish(device)
        self.streams.raise_failure()

    def _count_wait(self) -> None:
        self.counts.add(WAITS)
        self.counts.add(f"wait at {_caller()}")


def _current_stream(device: torch.device | None) -> int:
    index = torch_npu.npu.current_device() if device is None or device.index is None else device.index
    return int(torch_npu._C._npu_getCurrentRawStream(index))


def _caller() -> str:
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code.co_filename.startswith(_NOT_THE_CALLER):
        frame = frame.f_back
    return "an unknown place" if frame is None else f"{frame.f_code.co_filename[-200:]}:{frame.f_lineno}"
