"""Manages the folder of files that can be made again, such as fetched releases and cached verdicts."""

import contextlib
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

__all__ = ["Stamp", "cache_folder", "digest", "replacing", "stamp"]

Stamp = list[int] | None


def cache_folder(*parts: str) -> Path:
    """Returns a path inside dlpatch's cache. It creates nothing."""
    root = os.environ.get("XDG_CACHE_HOME", "").strip() or os.path.expanduser("~/.cache")
    return Path(root, "dlpatch", *parts)


def digest(*parts: object) -> str:
    """Returns a short hash of the values, for use in a file name."""
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:12]


def stamp(path: str) -> Stamp:
    """Returns a value that changes when the file is edited, created or removed."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a scratch path that becomes `path` on success, so that nobody reads half a file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        yield scratch
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)
