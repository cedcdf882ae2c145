"""The fallbacks of this environment's last engine run: workers build the layers, `status` runs elsewhere."""

from __future__ import annotations

import json
import sys
from contextlib import suppress
from pathlib import Path

from dlpatch.base.cache_dir import cache_folder, digest, replacing
from dlpatch.kernels import fallbacks
from dlpatch.kernels.fallbacks import Fallback


def _path(vendor: str) -> Path:
    return cache_folder("fallbacks", f"{vendor}-{digest(sys.prefix)}.json")


def write(vendor: str) -> None:
    # Each fallback is logged as well, so a read-only home must not stop an engine.
    with suppress(OSError), replacing(_path(vendor)) as draft:
        draft.write_text(json.dumps(fallbacks.recorded()))


def read(vendor: str) -> list[Fallback]:
    """This process's fallbacks if it builds layers itself, else those of the last process that did."""
    if fallbacks.listeners:
        return fallbacks.recorded()
    try:
        return [Fallback(*entry) for entry in json.loads(_path(vendor).read_text())]
    except (OSError, ValueError, TypeError):
        return []
