"""Decides which of this machine's devices a worker takes."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from vllm.config import get_current_vllm_config

from dlpatch.engines.shared.context import Context
from dlpatch.engines.vllm import compat, launch
from dlpatch.errors import UnsupportedError

if TYPE_CHECKING:
    from vllm.config import ParallelConfig

__all__ = ["bind_device"]


def bind_device(parallel: ParallelConfig, local_rank: int, context: Context) -> int:
    """Binds this process to its device, or to its share of the host, and returns that index."""
    launch.require_way_to_replicas(get_current_vllm_config())
    device, vendor = context.device, context.vendor
    assigned = None if device.is_host else compat.ASSIGNED_DEVICES.read(parallel)
    if not assigned:
        index = local_rank + _local_dp_rank(parallel) * parallel.local_world_size
    elif visible := os.environ.get(vendor.visible_devices_variable or ""):
        devices = [int(each) for each in visible.split(",")]
        if assigned[local_rank] not in devices:
            raise UnsupportedError(
                f"A vLLM worker was given device {assigned[local_rank]}, but its "
                f"{vendor.visible_devices_variable} is {visible}. With Ray, set that variable where each "
                "node is started, and not for vLLM."
            )
        index = devices.index(assigned[local_rank])
    else:
        index = assigned[local_rank]
    if not device.is_host and index >= device.count():
        raise UnsupportedError(
            f"A vLLM worker needs device {index}, but the vendor {vendor.name} sees only {device.count()}. "
            "Use fewer ranks, or make more devices visible."
        )
    notes = launch.notes(get_current_vllm_config())
    if device.is_host and not notes["chose_threads"]:
        # vLLM's choice is for a worker that only feeds an accelerator.
        for name in ("OMP_NUM_THREADS", launch.THREADS_SET_BY_VLLM):
            os.environ.pop(name, None)
    engines = max(notes["local_engines"], _local_dp_rank(parallel) + 1)
    device.bind(index, parallel.local_world_size * engines)
    return int(index)


def _local_dp_rank(parallel: ParallelConfig) -> int:
    return int(parallel.data_parallel_rank_local or 0)
