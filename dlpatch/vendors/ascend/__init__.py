"""Huawei Ascend, through torch_npu. Importing this does not import torch."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar

from packaging.version import Version

from dlpatch.kernels.limits import Limits
from dlpatch.vendors.ascend import affinity, diagnosis, installation, simulator, tuning
from dlpatch.vendors.ascend.attention_limits import attention_limits
from dlpatch.vendors.ascend.chips import release_of
from dlpatch.vendors.ascend.simulator import settings
from dlpatch.vendors.interface import Vendor
from dlpatch.vendors.traits import Requirements

if TYPE_CHECKING:
    from dlpatch.kernels.op import Op
    from dlpatch.vendors.device import Device

__all__ = ["vendor"]

_AUTOLOAD = "TORCH_DEVICE_BACKEND_AUTOLOAD"
_BATCHES_CACHED_PREFILLS = (2, 9)
#: Before it, the lengths of a captured attention call cannot be updated safely.
_UPDATES_GRAPHS = Version("2.8.0.post1")


class Ascend(Vendor):
    name = "ascend"
    device_type = "npu"
    collective_backend = "hccl"
    libraries = ("torch_npu",)
    ray_resource = "NPU"
    visible_devices_variable = "ASCEND_RT_VISIBLE_DEVICES"
    workarounds: ClassVar[Mapping[str, str]] = {
        "lmdeploy": "dlpatch.vendors.ascend.workarounds.lmdeploy",
        "vllm": "dlpatch.vendors.ascend.workarounds.vllm",
        "sglang": "dlpatch.vendors.ascend.workarounds.sglang",
    }
    rivals: ClassVar[Mapping[str, tuple[str, ...]]] = {
        "lmdeploy": ("dlinfer",),
        "vllm": ("vllm_ascend",),
        "sglang": ("sgl_kernel_npu",),
    }
    simulated_chips = tuple(settings.SOC_NAMES)
    triton_on_request = True
    requirements = Requirements(
        without_cpu_build="torch_npu refuses a CUDA build",
        torch=f">={installation.OLDEST_TORCH_NPU}",
        # torch_npu imports the first two. CANN's compiler runs in the engine's Python, and needs the rest.
        packages=(
            *("numpy", "pyyaml"),
            *("absl-py", "attrs", "cffi", "decorator", "pathlib2", "protobuf", "psutil", "requests", "scipy"),
            *("sympy", "typing_extensions"),
        ),
        beside_torch=("torch_npu=={torch}.*",),
    )

    def detect(self) -> bool:
        if settings.from_environment() or installation.device_count():
            self.check()
            return True
        # Without this, the user would meet torch's own failure to load its backend, or be served by the CPU.
        if installation.installed_version("torch_npu") and os.environ.get(_AUTOLOAD) != "0":
            installation.require_cann()
            if diagnosis.has_card():
                self.check()
                return True
        return False

    def check(self) -> None:
        installation.torch_npu_version()
        installation.chip()
        if simulated := settings.from_environment():
            simulator.start(simulated, installation.torch_npu_folder())

    def facts(self) -> Mapping[str, str]:
        return {
            "chip": installation.chip().name,
            "soc": installation.cann().soc,
            "cann": installation.cann().version or "unknown",
            "torch_npu": str(installation.torch_npu_version()),
            "runtime": "simulated" if settings.from_environment() else "hardware",
        }

    def caveats(self) -> Iterable[str]:
        if simulated := settings.from_environment():
            yield f"running on a simulated {simulated.chip}"
        elif unfit := diagnosis.why_variables_are_unfit():
            yield f"torch_npu may not import: {unfit.removesuffix('.')}"
        yield "the Ascend support has never run on a real device; `dlpatch verify --json` checks it on yours"

    def limits(self) -> Limits:
        limits, torch_npu = installation.chip().limits, installation.torch_npu_version()
        return replace(
            limits,
            block_sizes=attention_limits(
                installation.chip(), release_of(installation.cann().version)
            ).block_sizes,
            cached_prefill_runs_alone=limits.cached_prefill_runs_alone
            or torch_npu.release < _BATCHES_CACHED_PREFILLS,
            captures_graphs=limits.captures_graphs and torch_npu >= _UPDATES_GRAPHS,
        )

    def variables(self, environment: Mapping[str, str]) -> Mapping[str, str | None]:
        return tuning.variables(installation.chip(), installation.device_count(), environment)

    def release_host(self) -> None:
        affinity.release()

    def device(self) -> Device:
        self.check()
        from dlpatch.vendors.ascend.device import NpuDevice

        return NpuDevice()

    def kernels(self) -> Iterable[type[Op[Any]]]:
        from dlpatch.vendors.ascend.kernels import card_kernels

        return card_kernels()

    def simulate(self, chip: str) -> Mapping[str, str]:
        installation.torch_npu_version()
        return simulator.prepare(chip, installation.torch_npu_folder())

    def simulate_toolkit(self, version: str) -> Mapping[str, str]:
        return {settings.CANN_VARIABLE: settings.cann_named(version)}


vendor = Ascend()
