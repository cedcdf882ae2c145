"""An imaginary accelerator that shares the host's memory. Detection imports this, so it loads no torch."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from dlpatch.kernels.limits import Limits
from dlpatch.vendors.interface import Vendor

if TYPE_CHECKING:
    from dlpatch.kernels.op import Op
    from dlpatch.vendors.device import Device


class Acme(Vendor):
    name = "acme"
    device_type = "cpu"  # a real card has its own name in torch, such as "npu"

    def detect(self) -> bool:
        return os.path.exists("/dev/acme0")

    def limits(self) -> Limits:
        return Limits(
            dtypes=("bfloat16", "float32"),
            block_sizes=(32,),
            cache_layout="head_major",
            cached_prefill_runs_alone=True,
        )

    def device(self) -> Device:
        from acme_vendor.device import AcmeDevice

        return AcmeDevice(self.device_type)

    def kernels(self) -> Iterable[type[Op[Any]]]:
        from acme_vendor.kernels import GatedActivation, RmsNorm

        return [RmsNorm, GatedActivation]


vendor = Acme()
