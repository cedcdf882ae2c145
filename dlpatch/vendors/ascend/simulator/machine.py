"""The state that the parts of the simulator share in one process."""

from __future__ import annotations

from dlpatch.errors import SimulatorError
from dlpatch.vendors.ascend.simulator.counts import Counts
from dlpatch.vendors.ascend.simulator.passes import Passes
from dlpatch.vendors.ascend.simulator.runtime import Runtime
from dlpatch.vendors.ascend.simulator.settings import Settings
from dlpatch.vendors.ascend.simulator.tasks import Tasks

__all__ = ["Machine"]


class Machine:
    def __init__(self, settings: Settings, runtime: Runtime, torch_npu_release: tuple[int, ...]) -> None:
        self.chip = settings.chip
        self.runtime = runtime
        self.counts = Counts(settings.counts_folder)
        self.tasks = Tasks(self.counts)
        self.passes = Passes(self.counts, runtime.host_waits)
        self.refuses_mixed_batch = settings.refuse_mixed_batch
        if self.refuses_mixed_batch is None:
            self.refuses_mixed_batch = self.chip == "310P" or torch_npu_release < (2, 9)

    def synchronise(self, what: str) -> None:
        """Notes that a real device would make the host wait here."""
        if self.tasks.are_recorded:
            raise SimulatorError(f"a synchronisation during capture ({what})")
        self.passes.synchronised()
