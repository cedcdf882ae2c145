"""NVIDIA GPUs, on the Triton tier alone. It is never detected, because the engines serve them themselves."""

from collections.abc import Iterable

from dlpatch.kernels.limits import Limits
from dlpatch.vendors.portable import TritonVendor
from dlpatch.vendors.traits import Requirements

__all__ = ["vendor"]


class CudaVendor(TritonVendor):
    name = device_type = "cuda"
    graph_class = "CUDAGraph"
    collective_backend = "nccl"
    ray_resource = "GPU"
    visible_devices_variable = "CUDA_VISIBLE_DEVICES"
    requirements = Requirements(torch_build="cuda")
    remedy = "Install a CUDA build of torch, and check that nvidia-smi works."

    def caveats(self) -> Iterable[str]:
        yield "this vendor is for testing; without it, the engine serves the GPU itself, and faster"

    def limits(self) -> Limits:
        # The least shared memory of any card since Ampere, and the cores of an H100.
        return Limits(captures_graphs=True, shared_memory=99 * 1024, cores=132)


vendor = CudaVendor()
