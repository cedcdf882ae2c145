"""Puts the simulator's parts under a freshly imported torch_npu."""

from __future__ import annotations

import atexit

import torch
from packaging.version import Version

from dlpatch.vendors.ascend.simulator import aten, vendor_ops
from dlpatch.vendors.ascend.simulator.collectives import Collectives
from dlpatch.vendors.ascend.simulator.machine import Machine
from dlpatch.vendors.ascend.simulator.models import formats
from dlpatch.vendors.ascend.simulator.runtime import Runtime
from dlpatch.vendors.ascend.simulator.settings import Settings

__all__ = ["assemble"]

# A library's kernels stay registered only while it is alive.
_ATEN, _NPU = torch.library.Library("aten", "IMPL"), torch.library.Library("npu", "IMPL")


def assemble(settings: Settings, runtime: Runtime, torch_npu_version: str) -> Machine:
    """Registers the op models and the runtime's handlers."""
    machine = Machine(settings, runtime, Version(torch_npu_version).release)
    aten.install(machine, _ATEN)
    vendor_ops.install(machine, _NPU)
    formats.install(machine, _ATEN, _NPU)
    runtime.serve({**machine.handlers(), **machine.tasks.handlers(), **Collectives(machine).handlers()})
    # Another rank may still need this one's last collective.
    atexit.register(machine.streams.finish)
    return machine
