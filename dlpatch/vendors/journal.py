"""The fallbacks of this environment's last engine run. Layers are built in workers, `status` runs elsewhere."""

from __future__ import annotations

import hashlib
import json
import os
import sys
from contextlib import suppress
from pathlib import Path

from dlpatch.kernels import fallbacks
from dlpatch.kernels.fallbacks import Fallback


def _path(vendor: str) -> Path:
    environment = hashlib.sha256(os.fsencode(sys.prefix)).hexdigest()[:16]
    root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "dlpatch"
    return root / "fallbacks" / f"{vendor}-{environment}.json"


def write(vendor: str) -> None:
    # Each fallback is logged as well, so a read-only home must not stop an engine.
    with suppress(OSError, RuntimeError):
        path = _path(vendor)
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(f".{os.getpid()}")
        draft.write_text(json.dumps(fallbacks.recorded()))
        draft.replace(path)


def read(vendor: str) -> list[Fallback]:
    """This process's fallbacks if it builds layers itself, else those of the last process that did."""
    if fallbacks.listeners:
        return fallbacks.recorded()
    try:
        return [Fallback(*entry) for entry in json.loads(_path(vendor).read_text())]
    except (OSError, RuntimeError, ValueError, TypeError):
        return []
