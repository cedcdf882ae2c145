"""Runs the real torch_npu without an NPU. Importing this does not import torch."""

from __future__ import annotations

import os
import sys
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dlpatch import env
from dlpatch.errors import VendorError
from dlpatch.vendors.ascend.simulator.settings import CANN_VARIABLE, CHIP_VARIABLE, Settings, parse

if TYPE_CHECKING:
    from collections import Counter

    from dlpatch.vendors.ascend.simulator.machine import Machine

__all__ = ["counts_so_far", "prepare", "start"]

# The launch thread would run a kernel's entry point after its model.
_TORCH_NPU_VARIABLES = {"TASK_QUEUE_ENABLE": "0"}

_machines: list[Machine] = []


def prepare(chip: str, torch_npu: Path) -> dict[str, str]:
    """Builds the runtime, and returns the variables that put a new process on it."""
    settings = parse(chip, env.SIMULATOR_OPTIONS.text() or "")
    _libraries(torch_npu)
    return {CHIP_VARIABLE: settings.chip, CANN_VARIABLE: settings.cann, **_TORCH_NPU_VARIABLES}


@cache
def start(settings: Settings, torch_npu: Path) -> None:
    """Loads the stand-in runtime. The op models follow when torch_npu is imported."""
    from wrapt import register_post_import_hook

    from dlpatch.vendors.ascend.simulator.cuda_build import hide_cuda
    from dlpatch.vendors.ascend.simulator.runtime import Runtime

    if "torch_npu._C" in sys.modules:
        raise VendorError(
            "The simulator must start before torch_npu is imported, and once. "
            "Use: dlpatch run --vendor ascend --simulate -- COMMAND"
        )
    home = _libraries(torch_npu)
    os.environ.update(_TORCH_NPU_VARIABLES, ASCEND_HOME_PATH=str(home), ASCEND_OPP_PATH=str(home / "opp"))
    runtime = Runtime(home, settings)

    def attach(module: Any) -> None:
        from dlpatch.vendors.ascend.simulator.assembly import assemble

        _machines.append(assemble(settings, runtime, module.__version__))

    register_post_import_hook(hide_cuda, "torch._C")
    register_post_import_hook(attach, "torch_npu")


def counts_so_far() -> Counter[str]:
    """Returns how often each fused op, collective and graph has run in this process, and the host waited."""
    if not _machines:
        raise VendorError("This process has not imported torch_npu on the simulator.")
    return _machines[0].counts.totals.copy()


def _libraries(torch_npu: Path) -> Path:
    from dlpatch.base.cache_dir import cache_folder
    from dlpatch.vendors.ascend.simulator.build import built

    return built(torch_npu, cache_folder("ascend"))
