"""Manages the folder of files that can be made again, such as fetched releases and cached verdicts."""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

__all__ = [
    "Stamp",
    "cache_folder",
    "digest",
    "home_folder",
    "load_entry",
    "replacing",
    "save_entry",
    "stamp",
]

Stamp = list[int] | None


def home_folder() -> Path:
    """Returns the user's home. For a user without one, it returns a path under which nothing can exist."""
    home = os.path.expanduser("~")
    return Path(home if os.path.isabs(home) else os.devnull)


def cache_folder(*parts: str) -> Path:
    """Returns a path inside dlpatch's cache. It creates nothing."""
    named = os.path.expanduser(os.environ.get("XDG_CACHE_HOME", "").strip())
    root = Path(named) if named and not named.startswith("~") else home_folder() / ".cache"
    return root.joinpath("dlpatch", *parts)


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


def save_entry(path: Path, value: object) -> None:
    """Saves a value as JSON, with a checksum. A cache that cannot be written is no error."""
    content = json.dumps(value).encode()
    with contextlib.suppress(OSError), replacing(path) as scratch:
        scratch.write_bytes(_checksum(path, content) + b"\n" + content)


def load_entry(path: Path) -> Any:
    """Returns what `save_entry` saved under this path, or None if it is absent or damaged."""
    with contextlib.suppress(OSError):
        checksum, _, content = path.read_bytes().partition(b"\n")
        if checksum == _checksum(path, content):
            return json.loads(content)
    return None


def _checksum(path: Path, content: bytes) -> bytes:
    return hashlib.sha256(os.fsencode(path.name) + content).hexdigest().encode()


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a scratch path that becomes `path` on success, so that nobody reads half a file.

    A symbolic link stays, and so do the permissions of the file.
    """
    path = Path(os.path.realpath(path))
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        yield scratch
        with contextlib.suppress(FileNotFoundError):
            scratch.chmod(path.stat().st_mode)
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)
