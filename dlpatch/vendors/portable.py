"""The base of a vendor that brings only a device with a Triton backend. Provisional."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, ClassVar

from dlpatch.errors import VendorError
from dlpatch.kernels.limits import Limits
from dlpatch.vendors.interface import Vendor
from dlpatch.vendors.traits import Capabilities

if TYPE_CHECKING:
    from dlpatch.vendors.device import Device

__all__ = ["TritonVendor"]


class TritonVendor(Vendor):
    """A vendor whose torch module mirrors `torch.cuda`. It gets the Triton tier, and graphs if it has any."""

    #: The module whose import adds the device to torch. None: torch has the device already.
    torch_module: ClassVar[str | None] = None
    #: The name of the graph's class in `torch.TYPE`, such as "CUDAGraph". None: decode steps run eagerly.
    graph_class: ClassVar[str | None] = None
    #: What to do if torch sees no device, as the end of an error.
    remedy: ClassVar[str] = "Check the device's driver, and that this torch is built for it."

    def detect(self) -> bool:
        """Never finds it, so that users name it. Override it to look for the driver."""
        return False

    def capabilities(self) -> Capabilities:
        return Capabilities(
            triton=True, streams=True, pinned_memory=True, graphs=self.limits().captures_graphs
        )

    def limits(self) -> Limits:
        return Limits(captures_graphs=self.graph_class is not None)

    def device(self) -> Device:
        import torch

        from dlpatch.vendors.shared.cuda_like import GraphDevice

        try:
            if self.torch_module:
                importlib.import_module(self.torch_module)
        except ImportError as error:
            raise VendorError(
                f"The vendor {self.name} cannot import {self.torch_module}: {error}."
            ) from error
        if not hasattr(torch, self.device_type):
            raise VendorError(
                f"There is no torch.{self.device_type}. Correct `device_type` of the vendor {self.name}, "
                "or name in `torch_module` the module that adds the device."
            )
        device = GraphDevice(self.device_type, self.graph_class or "")
        if self.graph_class and not hasattr(device.api, self.graph_class):
            raise VendorError(
                f"There is no torch.{self.device_type}.{self.graph_class}. Correct `graph_class` of the "
                f"vendor {self.name}, or set it to None."
            )
        device.require_one(self.remedy)
        return device
