"""NVIDIA GPUs, with no kernel of their own: a common, truly asynchronous device to test adapters on."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from dlpatch.kernels.limits import Limits
from dlpatch.vendors.interface import Vendor
from dlpatch.vendors.traits import Capabilities, Requirements

if TYPE_CHECKING:
    from dlpatch.vendors.device import Device

__all__ = ["vendor"]


class CudaVendor(Vendor):
    name = device_type = "cuda"
    collective_backend = "nccl"
    ray_resource = "GPU"
    visible_devices_variable = "CUDA_VISIBLE_DEVICES"
    requirements = Requirements(torch_build="cuda")

    def detect(self) -> bool:
        """Never finds it, because the engines serve NVIDIA's GPUs themselves."""
        return False

    def caveats(self) -> Iterable[str]:
        yield "this vendor is for testing; without it, the engine serves the GPU itself, and faster"

    def capabilities(self) -> Capabilities:
        return Capabilities(triton=True, streams=True, pinned_memory=True, graphs=True)

    def limits(self) -> Limits:
        return Limits(captures_graphs=True)

    def device(self) -> Device:
        from dlpatch.vendors.shared.cuda_like import GraphDevice

        device = GraphDevice(self.device_type, graph_class="CUDAGraph")
        device.require_one("Install a CUDA build of torch, and check that nvidia-smi works.")
        return device


vendor = CudaVendor()
