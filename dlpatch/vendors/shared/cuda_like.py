"""Stream graphs and cumulative lengths, for devices that follow CUDA's conventions."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from dlpatch.errors import VendorError
from dlpatch.kernels.batch import Batch
from dlpatch.kernels.graph import Graph
from dlpatch.kernels.transfer import upload
from dlpatch.vendors.device import Device
from dlpatch.vendors.shared.stream_graph import StreamGraph

__all__ = ["GraphDevice", "as_rows", "kv_starts", "starts_on_device"]


class GraphDevice(Device):
    """A device whose torch module has `graph`, `graph_pool_handle` and the class named `graph_class`."""

    def __init__(self, device_type: str, graph_class: str) -> None:
        super().__init__(device_type)
        self._graph_class = graph_class

    def require_one(self, remedy: str) -> None:
        """Raises `VendorError`, ending with `remedy`, if torch sees no device."""
        if not self.count():
            raise VendorError(f"torch {torch.__version__} sees no {self.type} device. {remedy}")

    def new_graph(self) -> Graph:
        return StreamGraph(self.api, getattr(self.api, self._graph_class)())


def starts_on_device(lengths: Sequence[int], device: torch.device) -> Tensor:
    """Returns cumulative int32 lengths with a leading zero."""
    return upload(list(accumulate(lengths, initial=0)), device, torch.int32)


def kv_starts(batch: Batch) -> Tensor:
    """Returns `starts_on_device` of `kv_lens`, made once in each step."""
    if kv_starts not in batch.memo:
        batch.memo[kv_starts] = starts_on_device(batch.kv_lens, batch.slots.device)
    starts: Tensor = batch.memo[kv_starts]
    return starts


def as_rows(x: Tensor) -> Tensor:
    """Returns [..., width] as a contiguous matrix."""
    return x.reshape(-1, x.shape[-1]).contiguous()
