"""Finds the device, CANN and torch_npu, without importing torch."""

from __future__ import annotations

import json
import subprocess
import sys
from dataclasses import dataclass
from functools import cache
from importlib import metadata, util
from pathlib import Path

from packaging.version import Version

from dlpatch.errors import VendorError
from dlpatch.vendors import foreign
from dlpatch.vendors.ascend import diagnosis
from dlpatch.vendors.ascend.chips import Chip, chip_of
from dlpatch.vendors.ascend.simulator import settings

__all__ = [
    "OLDEST_TORCH_NPU",
    "cann",
    "chip",
    "device_count",
    "installed_version",
    "require_cann",
    "torch_npu_folder",
    "torch_npu_version",
]

OLDEST_TORCH_NPU = Version("2.8.0")
DEVICE_FILES = Path("/dev")

_SIMULATE = "Without a device, use the simulator: dlpatch run --vendor ascend --simulate -- COMMAND."
# In a process of its own, so that this one can still fork, and survives a broken driver.
_PROBE = """
import ctypes, json
try:
    acl = ctypes.CDLL("libascendcl.so")
except OSError as error:
    print(json.dumps({"error": str(error)}))
else:
    acl.aclrtGetSocName.restype = ctypes.c_char_p
    version = ctypes.create_string_buffer(1024)
    if hasattr(acl, "aclsysGetCANNVersion"):
        acl.aclsysGetCANNVersion(0, version)
    print(json.dumps({"soc": (acl.aclrtGetSocName() or b"").decode(), "version": version.value.decode()}))
"""


@dataclass(frozen=True)
class Cann:
    """What CANN reports about itself and the device."""

    #: Empty if CANN sees no device.
    soc: str = ""
    version: str = ""
    #: Why its libraries do not load.
    error: str = ""


def device_count() -> int:
    """Returns how many devices the driver shows to this host or container."""
    return len(list(DEVICE_FILES.glob("davinci[0-9]*")))


def installed_version(distribution: str) -> Version | None:
    try:
        return Version(metadata.version(distribution))
    except metadata.PackageNotFoundError:
        return None


def torch_npu_folder() -> Path:
    spec = util.find_spec("torch_npu")
    if spec is None or spec.origin is None:
        raise VendorError("torch_npu is not installed. Run: dlpatch install ENGINE --vendor ascend")
    return Path(spec.origin).parent


def torch_npu_version() -> Version:
    """Returns torch_npu's version. Raises `VendorError` if it is missing, too old or for another torch."""
    torch, torch_npu = installed_version("torch"), installed_version("torch_npu")
    if torch is None or torch_npu is None:
        missing = "torch_npu" if torch_npu is None else "torch"
        raise VendorError(f"{missing} is not installed. Run: dlpatch install ENGINE --vendor ascend")
    if torch_npu.release < OLDEST_TORCH_NPU.release:
        raise VendorError(
            f"torch_npu {torch_npu} is too old. Install torch and torch_npu {OLDEST_TORCH_NPU} or later."
        )
    if torch.release[:3] != torch_npu.release[:3]:
        raise VendorError(
            f"torch_npu {torch_npu} is built for torch {torch_npu.base_version}, but torch {torch} is "
            f"installed. Run `pip install --no-deps 'torch_npu=={torch.base_version}.*'`, "
            f"or `dlpatch install ENGINE --vendor ascend --torch {torch_npu.base_version}`."
        )
    return torch_npu


@cache
def cann() -> Cann:
    simulated = settings.from_environment()
    if simulated:
        return Cann(settings.SOC_NAMES[simulated.chip], simulated.cann)
    try:
        command = [sys.executable, "-I", "-S", "-c", _PROBE]
        answer = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
        return Cann(**json.loads(next(line for line in answer.splitlines() if line.startswith('{"'))))
    except (subprocess.SubprocessError, StopIteration) as error:
        return Cann(error=f"loading libascendcl.so failed with {type(error).__name__}")


def require_cann() -> None:
    if cann().error:
        message = (
            f"torch_npu is installed, but CANN does not load ({cann().error}). "
            f"{diagnosis.why_cann_does_not_load(cann().error)}"
        )
        if not device_count():
            message += (
                f" {_SIMULATE} To use the CPU, uninstall torch_npu: without CANN it breaks `import torch`."
            )
        raise VendorError(message)


@cache
def chip() -> Chip:
    require_cann()
    if not cann().soc:
        hint = "" if device_count() else f" {_SIMULATE} To use the CPU, set DLPATCH_VENDOR=cpu."
        raise VendorError(f"CANN finds no Ascend device. {diagnosis.why_no_device(DEVICE_FILES)}{hint}")
    if (build := foreign.torch_build()) not in (None, "cpu") and not settings.from_environment():
        release = torch_npu_version().base_version
        raise VendorError(
            f"This torch is built for {build}, and torch_npu loads only beside the CPU build. Run "
            f"`pip install torch=={release}+cpu --index-url https://download.pytorch.org/whl/cpu`."
        )
    return chip_of(cann().soc)
