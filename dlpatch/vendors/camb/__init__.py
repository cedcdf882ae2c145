"""Cambricon MLUs, on torch_mlu and torch_mlu_ops. Importing this loads neither them nor torch."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from glob import glob
from typing import TYPE_CHECKING, Any, ClassVar

from dlpatch.kernels.limits import Limits
from dlpatch.vendors.interface import Vendor
from dlpatch.vendors.shared.libraries import require_libraries
from dlpatch.vendors.traits import Capabilities, Requirements

if TYPE_CHECKING:
    from dlpatch.kernels.op import Op
    from dlpatch.vendors.device import Device

__all__ = ["vendor"]

DRIVER_NODE = "/dev/cambricon_dev*"
_OLDEST = {"torch_mlu": "1.0", "torch_mlu_ops": "1.5.0"}


class CambVendor(Vendor):
    name = "camb"
    device_type = "mlu"
    libraries = tuple(_OLDEST)
    collective_backend = "cncl"
    ray_resource = "MLU"
    visible_devices_variable = "MLU_VISIBLE_DEVICES"
    workarounds: ClassVar[Mapping[str, str]] = {"sglang": "dlpatch.vendors.camb.workarounds.sglang"}
    rivals: ClassVar[Mapping[str, tuple[str, ...]]] = {"lmdeploy": ("dlinfer",), "vllm": ("vllm_mlu",)}
    triton_on_request = True
    requirements = Requirements(from_its_maker="torch or the kernel libraries")

    def detect(self) -> bool:
        return bool(glob(DRIVER_NODE)) and os.environ.get("MLU_VISIBLE_DEVICES") not in ("", "-1")

    def check(self) -> None:
        require_libraries(self.name, _OLDEST, "Cambricon's SDK, in the builds for your torch")

    def caveats(self) -> Iterable[str]:
        yield "never run on an MLU, only against stand-ins for its libraries: run `dlpatch verify` first"

    def variables(self, environment: Mapping[str, str]) -> Mapping[str, str | None]:
        # Collectives need to see every card of their node, and Ray hides cards by the driver's variable.
        return {"RAY_EXPERIMENTAL_NOSET_CN_VISIBLE_DEVICES": "1"}

    def capabilities(self) -> Capabilities:
        return Capabilities(streams=True, pinned_memory=True, graphs=True)

    def limits(self) -> Limits:
        return Limits(block_sizes=(16,), cache_layout="head_major", captures_graphs=True)

    def device(self) -> Device:
        import torch_mlu  # noqa: F401 - it makes torch.mlu

        from dlpatch.vendors.shared.cuda_like import GraphDevice

        device = GraphDevice(self.device_type, graph_class="MLUGraph")
        device.require_one("Check that cnmon works, and that MLU_VISIBLE_DEVICES names a device.")
        return device

    def kernels(self) -> Iterable[type[Op[Any]]]:
        from dlpatch.vendors.camb.kernels import KERNELS

        return KERNELS


vendor = CambVendor()
