"""The NPU."""

from __future__ import annotations

import torch

from dlpatch.errors import VendorError
from dlpatch.kernels.graph import Graph
from dlpatch.vendors.ascend import affinity, installation
from dlpatch.vendors.ascend.graph import NpuGraph
from dlpatch.vendors.device import Device

__all__ = ["NpuDevice"]


class NpuDevice(Device):
    def __init__(self) -> None:
        super().__init__("npu")
        # 310P would otherwise compile every op anew for each shape.
        self.api.set_compile_mode(jit_compile=False)

    def bind(self, local_rank: int, local_ranks: int = 1) -> None:
        if local_rank >= self.count():
            raise VendorError(
                f"Rank {local_rank} of this machine needs an NPU of its own, but {self.count()} are visible. "
                "Use fewer ranks, or list more devices in ASCEND_RT_VISIBLE_DEVICES."
            )
        # First, so that CANN's threads and pinned memory begin near the card.
        if cores := affinity.bind_near(installation.chip(), local_rank):
            torch.set_num_threads(min(torch.get_num_threads(), len(cores)))
        super().bind(local_rank, local_ranks)

    def new_graph(self) -> Graph:
        return NpuGraph()
