"""Which of this machine's devices a worker takes."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from dlpatch.engines.shared import active
from dlpatch.errors import UnsupportedError

if TYPE_CHECKING:
    from vllm.config import ParallelConfig


def local_ranks(parallel: ParallelConfig) -> int:
    """How many workers share this machine, those of other data-parallel engines included."""
    return int(parallel.local_world_size * max(parallel.data_parallel_size_local, _replica(parallel) + 1))


def bind_device(parallel: ParallelConfig, local_rank: int) -> int:
    """Binds this process to its device, or to its share of the host, and returns that index."""
    device = active.context().device
    # Ray, or the launcher of data-parallel engines, may have chosen physical devices for this engine.
    assigned = None if device.is_host else getattr(parallel, "assigned_physical_gpu_ids", None)
    if assigned:
        visible = os.environ.get(active.context().vendor.visible_devices_variable or "")
        index = [int(each) for each in visible.split(",")].index(assigned[local_rank]) if visible else None
        index = assigned[local_rank] if index is None else index
    else:
        index = local_rank + _replica(parallel) * parallel.local_world_size
    if not device.is_host and index >= device.count():
        raise UnsupportedError(
            f"A vLLM worker needs device {index}, but vendor {active.context().vendor.name} sees {device.count()}. "
            "Use fewer ranks, or make more devices visible."
        )
    device.bind(index, local_ranks(parallel))
    return int(index)


def _replica(parallel: ParallelConfig) -> int:
    return int(parallel.data_parallel_rank_local or 0)
