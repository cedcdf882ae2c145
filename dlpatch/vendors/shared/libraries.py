"""Checks that a vendor's Python libraries are installed, without importing them."""

from __future__ import annotations

from collections.abc import Mapping

from packaging.version import InvalidVersion, Version

from dlpatch.base.versions import installed_version
from dlpatch.errors import VendorError

__all__ = ["require_libraries"]


def require_libraries(vendor: str, oldest: Mapping[str, str], source: str) -> None:
    """Raises `VendorError` naming each distribution that is missing or older than its entry in `oldest`."""
    problems = []
    for name, least in oldest.items():
        version = installed_version(name)
        if version is None:
            problems.append(f"{name} is not installed (needed: {least} or later)")
        elif _is_older(version, least):
            problems.append(f"{name} {version} is too old (needed: {least} or later)")
    if problems:
        raise VendorError(
            f"The vendor {vendor} cannot work here: {'; '.join(problems)}. Install from {source}, "
            "or choose another vendor with DLPATCH_VENDOR."
        )


def _is_older(version: str, least: str) -> bool:
    try:
        found = Version(version.partition("+")[0])
    except InvalidVersion:
        return False  # a private build, whose version says nothing
    return Version(found.base_version) < Version(least)
