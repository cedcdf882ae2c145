"""Checks that a vendor's Python libraries are installed, without importing them."""

from __future__ import annotations

from collections.abc import Mapping
from importlib import metadata

from packaging.version import InvalidVersion, Version

from dlpatch.core.errors import VendorError


def installed_versions(names: Mapping[str, str]) -> dict[str, str]:
    versions = {}
    for name in names:
        try:
            versions[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            continue
    return versions


def require_libraries(vendor: str, oldest: Mapping[str, str], source: str) -> None:
    """Raises `VendorError` naming each distribution that is missing or older than its entry in `oldest`."""
    versions, faults = installed_versions(oldest), []
    for name, least in oldest.items():
        if name not in versions:
            faults.append(f"{name} is not installed (needed: {least} or later)")
        elif _is_older(versions[name], least):
            faults.append(f"{name} {versions[name]} is too old (needed: {least} or later)")
    if faults:
        raise VendorError(
            f"Vendor {vendor} cannot work here: {'; '.join(faults)}. Install from {source}, "
            "or choose another vendor with DLPATCH_VENDOR."
        )


def _is_older(version: str, least: str) -> bool:
    try:
        return Version(version.partition("+")[0]).release < Version(least).release
    except InvalidVersion:
        return False  # a private build, whose version says nothing
