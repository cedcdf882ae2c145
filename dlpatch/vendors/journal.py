"""A file with the fallbacks of this environment's last engine run, for `status` in another process."""

from __future__ import annotations

import json
import sys
from contextlib import suppress
from pathlib import Path

from dlpatch.base.cache_dir import cache_folder, digest, replacing
from dlpatch.kernels import fallbacks
from dlpatch.kernels.fallbacks import Fallback

__all__ = ["read", "start"]

#: The vendors for which this process builds layers.
_started: set[str] = set()


def _path(vendor: str) -> Path:
    return cache_folder("fallbacks", f"{vendor}-{digest(sys.prefix)}.json")


def start(vendor: str) -> None:
    """Declares that this process builds layers, and keeps the journal up to date from now on."""
    if vendor not in _started:
        _started.add(vendor)
        _write(vendor)
        fallbacks.listeners.append(lambda: _write(vendor))


def _write(vendor: str) -> None:
    # Each fallback is logged as well, so a read-only home must not stop an engine.
    with suppress(OSError), replacing(_path(vendor)) as draft:
        draft.write_text(json.dumps(fallbacks.recorded()))


def read(vendor: str) -> list[Fallback]:
    """Returns this process's fallbacks if it builds layers, else those of the last process that did."""
    if vendor in _started:
        return fallbacks.recorded()
    try:
        return [Fallback(*entry) for entry in json.loads(_path(vendor).read_text())]
    except (OSError, ValueError, TypeError):
        return []
