"""Chooses the version and the build of torch that `dlpatch install` installs."""

from __future__ import annotations

import platform
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from dlpatch.env import logger
from dlpatch.errors import InstallError
from dlpatch.index.client import Index
from dlpatch.releases.catalogue import load_matrix

if TYPE_CHECKING:
    from dlpatch.vendors.interface import Vendor

__all__ = ["choose_torch", "is_cpu_build", "is_cuda_torchvision", "pin_torch"]

_CPU_PAGES = "https://download.pytorch.org/whl/cpu/torch/ https://download.pytorch.org/whl/cpu/torchvision/"
#: PyPI's wheels for aarch64 are CPU builds up to these releases, and CUDA builds after them.
_LAST_ARM_TORCH, _LAST_ARM_TORCHVISION = Version("2.10.0"), Version("0.25.0")


def choose_torch(
    engine: str,
    version: str,
    vendor: Vendor,
    requested: str | None,
    installed: Mapping[str, str],
    index: Index | None,
) -> str:
    """Returns the torch that is there if it serves, or else the one to install. Raises InstallError."""
    needs = vendor.requirements
    present, needs_cuda = installed.get("torch"), needs.torch_build == "cuda"
    tried = load_matrix().tried_torch(engine, version, vendor.name)[0]
    if given := requested or present:
        release = Version(given).base_version
        if release not in SpecifierSet(needs.torch):
            raise InstallError(
                f"The vendor {vendor.name} needs torch{needs.torch}, and not {given}. "
                f"To install one that fits, give --torch {tried}."
            )
        if needs_cuda and is_cpu_build(given):
            raise InstallError(
                f"The vendor {vendor.name} needs a CUDA build of torch, but {given} is a CPU "
                f"build. To install one, give --torch {release}."
            )
    if needs_cuda and is_cpu_build(present or ""):
        present = None
    if present and (not requested or SpecifierSet(f"=={requested}").contains(present, prereleases=True)):
        return present
    torch = requested or tried
    if index is None or "+" in torch or sys.platform != "linux":
        return torch
    builds = {link.version for link in index.wheels("torch") if link.installs_here}
    if needs_cuda:
        for_cuda = (each for each in builds if each.public == torch and (each.local or "cu").startswith("cu"))
        return str(max(for_cuda, default=torch))
    if Version(f"{torch}+cpu") in builds:
        return f"{torch}+cpu"
    if not needs.without_cpu_build or _is_for_arm_cpus(Version(torch), _LAST_ARM_TORCH):
        return torch
    lack = f"Your index has no CPU build of torch {torch}, and {needs.without_cpu_build}."
    remedy = f"To get one, set PIP_FIND_LINKS='{_CPU_PAGES}'."
    if not requested and platform.machine() == "aarch64" and _LAST_ARM_TORCH in builds:
        logger.info(f"{lack} So torch {_LAST_ARM_TORCH} is taken, whose build for this host is for the CPU.")
        return str(_LAST_ARM_TORCH)
    logger.warning(f"{lack} {remedy}")
    return torch


def pin_torch(torch: str, vendor: Vendor) -> str:
    # `==2.13.0` would also take 2.13.0+cpu, and prefer it.
    is_exact = vendor.requirements.torch_build == "cuda" and "+" not in torch
    return f"torch{'===' if is_exact else '=='}{torch}"


def is_cpu_build(torch: str) -> bool:
    """Tells whether the version says so."""
    return torch.endswith("+cpu")


def is_cuda_torchvision(version: Version) -> bool:
    """Tells whether its compiled operators need a CUDA build of torch."""
    return version.local not in ("cpu", "portable") and not _is_for_arm_cpus(version, _LAST_ARM_TORCHVISION)


def _is_for_arm_cpus(version: Version, last: Version) -> bool:
    return platform.machine() == "aarch64" and not version.local and version.release <= last.release
