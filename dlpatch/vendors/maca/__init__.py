"""MetaX GPUs, on mcoplib and MetaX's flash_attn. Importing this loads neither them nor torch."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from dlpatch.kernels.limits import Limits
from dlpatch.vendors.interface import Vendor
from dlpatch.vendors.shared.libraries import require_libraries
from dlpatch.vendors.traits import Capabilities, Requirements

if TYPE_CHECKING:
    from dlpatch.kernels.op import Op
    from dlpatch.vendors.device import Device

__all__ = ["vendor"]

DRIVER_NODE = "/dev/mxcd"
# mcoplib has offered its MoE kernel under one name since 0.4.3.
_OLDEST = {"mcoplib": "0.4.3", "flash_attn": "2.6"}


class MacaVendor(Vendor):
    name = "maca"
    device_type = "cuda"
    libraries = (*_OLDEST, "mctlassEx")
    collective_backend = "nccl"  # MetaX's torch puts MCCL behind this name
    ray_resource = "GPU"
    visible_devices_variable = "CUDA_VISIBLE_DEVICES"
    rivals: ClassVar[Mapping[str, tuple[str, ...]]] = {"lmdeploy": ("dlinfer",), "vllm": ("vllm_metax",)}
    triton_on_request = True
    requirements = Requirements(from_its_maker="torch, Triton or the kernel libraries")

    def detect(self) -> bool:
        """Looks for the driver's node, since to torch the device looks like NVIDIA's."""
        return os.path.exists(DRIVER_NODE) and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1")

    def check(self) -> None:
        require_libraries(self.name, _OLDEST, "MetaX's package index, in the builds for your MACA release")

    def caveats(self) -> Iterable[str]:
        yield "never run on a MetaX GPU, only against stand-ins for its libraries: run `dlpatch verify` first"

    def capabilities(self) -> Capabilities:
        return Capabilities(triton=True, streams=True, pinned_memory=True, graphs=True)

    def limits(self) -> Limits:
        return Limits(
            dtypes=("bfloat16", "float16"), block_sizes=(16, 32, 64, 128, 256), captures_graphs=True
        )

    def device(self) -> Device:
        from dlpatch.vendors.shared.cuda_like import GraphDevice

        device = GraphDevice(self.device_type, graph_class="CUDAGraph")
        device.require_one(
            "Install MetaX's build of torch (its version has +metax), and check that mx-smi works."
        )
        return device

    def kernels(self) -> Iterable[type[Op[Any]]]:
        from dlpatch.vendors.maca.kernels import KERNELS

        return KERNELS


vendor = MacaVendor()
