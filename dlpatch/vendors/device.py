"""A vendor's device, as adapters see it. Provisional."""

from __future__ import annotations

from typing import Any

import torch

from dlpatch.kernels.graph import CannotCapture, Graph


class Device:
    """The defaults suit a device whose torch module (`torch.npu`, `torch.mlu`) mirrors `torch.cuda`."""

    def __init__(self, device_type: str) -> None:
        self.type = device_type
        #: The torch module with `Stream`, `Event`, `stream` and `current_stream`.
        self.api: Any = getattr(torch, device_type)

    @property
    def is_host(self) -> bool:
        """Tensors live in ordinary memory and ops finish before they return: no streams, no pinning."""
        return self.type == "cpu"

    @property
    def torch_device(self) -> torch.device:
        """The device that this process is bound to."""
        return torch.device("cpu") if self.is_host else torch.device(self.type, self.api.current_device())

    def name(self) -> str:
        return self.type if self.is_host else str(self.api.get_device_name())

    def count(self) -> int:
        """How many ranks this machine can hold."""
        return int(self.api.device_count())

    def bind(self, local_rank: int, local_ranks: int = 1) -> None:
        """Gives this worker its device, or its share of the host, out of `local_ranks` on the machine."""
        if not self.is_host:
            self.api.set_device(local_rank)

    def memory(self) -> tuple[int, int]:
        """Free and total bytes."""
        free, total = self.api.mem_get_info()
        return int(free), int(total)

    def default_cache_bytes(self) -> int | None:
        """This rank's cache size when the user names none. None: the engine's rule, applied to `memory`."""
        return None

    def synchronize(self) -> None:
        if not self.is_host:
            self.api.synchronize()

    def empty_cache(self) -> None:
        """Returns the allocator's unused memory."""
        if not self.is_host:
            self.api.empty_cache()

    def release_threads(self) -> None:
        """The calling thread has loaded the model, and another will run it."""

    def new_graph(self) -> Graph:
        """Needed where `Limits.captures_graphs` is set."""
        raise CannotCapture(f"the {self.type} device has no graphs")
