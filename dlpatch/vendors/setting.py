"""Names all that a kernel's behaviour depends on, so that no verdict of a trial outlives it."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator

from dlpatch.base.cache_dir import digest, stamp
from dlpatch.base.versions import installed_version
from dlpatch.vendors.dispatching import compiler_of
from dlpatch.vendors.interface import Vendor

__all__ = ["setting_of"]


def setting_of(vendor: Vendor, device_name: str) -> str:
    """Returns a name for the chip, the versions, and the files of the contracts and of the vendor."""
    versions = [installed_version(name) for name in ("dlpatch", "torch", *vendor.libraries)]
    versions.append(compiler_of(vendor))
    # A checkout changes its code and keeps its version.
    files = [stamp(file) for name in ("dlpatch.kernels", type(vendor).__module__) for file in _files(name)]
    return f"{vendor.name}-{digest(device_name, sorted(vendor.facts().items()), versions, files)}"


def _files(module_name: str) -> Iterator[str]:
    module = sys.modules.get(module_name)
    yield getattr(module, "__file__", None) or ""
    for root in getattr(module, "__path__", ()):
        for folder, _, names in sorted(os.walk(root)):
            if os.path.basename(folder) != "__pycache__":
                yield from (os.path.join(folder, name) for name in sorted(names))
