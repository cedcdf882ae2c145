"""Decides which of this machine's devices a worker takes."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from dlpatch.engines.shared.context import Context
from dlpatch.engines.vllm import compat
from dlpatch.errors import UnsupportedError

if TYPE_CHECKING:
    from vllm.config import ParallelConfig

__all__ = ["bind_device", "local_ranks"]


def local_ranks(parallel: ParallelConfig) -> int:
    """Returns how many workers share this machine, those of other data-parallel engines included."""
    return int(
        parallel.local_world_size * max(parallel.data_parallel_size_local, _local_dp_rank(parallel) + 1)
    )


def bind_device(parallel: ParallelConfig, local_rank: int, context: Context) -> int:
    """Binds this process to its device, or to its share of the host, and returns that index."""
    device, vendor = context.device, context.vendor
    assigned = None if device.is_host else compat.ASSIGNED_DEVICES.read(parallel)
    if not assigned:
        index = local_rank + _local_dp_rank(parallel) * parallel.local_world_size
    elif visible := os.environ.get(vendor.visible_devices_variable or ""):
        index = [int(each) for each in visible.split(",")].index(assigned[local_rank])
    else:
        index = assigned[local_rank]
    if not device.is_host and index >= device.count():
        raise UnsupportedError(
            f"A vLLM worker needs device {index}, but the vendor {vendor.name} sees only {device.count()}. "
            "Use fewer ranks, or make more devices visible."
        )
    device.bind(index, local_ranks(parallel))
    return int(index)


def _local_dp_rank(parallel: ParallelConfig) -> int:
    return int(parallel.data_parallel_rank_local or 0)
