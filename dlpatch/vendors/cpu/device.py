"""The host as a device."""

from __future__ import annotations

import os

import torch

from dlpatch.kernels.graph import Graph
from dlpatch.vendors.cpu import host, openmp
from dlpatch.vendors.cpu.graph import CpuGraph
from dlpatch.vendors.device import Device

__all__ = ["CpuDevice"]

# The cache shares memory with everything else on the machine, so by default it takes little.
_LARGEST_DEFAULT_CACHE = 2 << 30
_SHARE_OF_FREE_MEMORY = 0.25


class CpuDevice(Device):
    def __init__(self) -> None:
        super().__init__("cpu")
        self._local_ranks = 1
        # What this process may hold in all, as one of several ranks.
        self._allowance = 0

    def count(self) -> int:
        """Allows at least 8 ranks. They may share cores, so a small machine can run a parallel layout."""
        return max(host.cores(), 8)

    def bind(self, local_rank: int, local_ranks: int = 1) -> None:
        self._local_ranks = local_ranks
        self._allowance = host.private_bytes() + host.memory()[0] // local_ranks
        if not os.environ.get("OMP_NUM_THREADS"):
            torch.set_num_threads(max(1, host.physical_cores() // local_ranks))

    def memory(self) -> tuple[int, int]:
        available, total = host.memory()
        free = available // self._local_ranks
        if self._local_ranks > 1:
            # The other ranks may not have loaded their weights yet.
            free = min(free, max(0, self._allowance - host.private_bytes()))
        return free, total // self._local_ranks

    def default_cache_bytes(self) -> int:
        return min(_LARGEST_DEFAULT_CACHE // self._local_ranks, int(self.memory()[0] * _SHARE_OF_FREE_MEMORY))

    def release_threads(self) -> None:
        openmp.stop_threads()

    def new_graph(self) -> Graph:
        return CpuGraph()
