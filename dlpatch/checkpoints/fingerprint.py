"""Tells two checkpoints apart by all their bytes. A file is read once, and its checksums are kept."""

from __future__ import annotations

import fcntl
import hashlib
import json
import os
import random
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from dlpatch.base.cache_dir import cache_folder, digest, load_entry, save_entry, stamp
from dlpatch.checkpoints.files import weight_files

__all__ = ["fingerprint"]

_READ_BYTES = 4 << 20
_FILES_AT_ONCE = 8


def fingerprint(folder: Path) -> str:
    """Returns a hash of config.json and of every tensor. Copies agree, wherever they lie and however cut."""
    config = folder / "config.json"
    stated = json.loads(config.read_bytes()) if config.exists() else {}
    whole = hashlib.sha256(json.dumps(stated, sort_keys=True).encode())
    files = weight_files(folder)
    with ThreadPoolExecutor(_FILES_AT_ONCE) as threads:
        # The ranks of a host share the work, if each begins elsewhere. An engine gives them all one seed.
        found = threads.map(_kept_checksums, random.SystemRandom().sample(files, len(files)))
        whole.update(json.dumps(sorted(pair for each in found for pair in each.items())).encode())
    return whole.hexdigest()[:16]


def _kept_checksums(file: Path) -> dict[str, int]:
    path = os.path.realpath(file)
    entry, identity = cache_folder("checksums", digest(path, file.name)), [os.stat(path).st_ino, stamp(path)]
    with _locked(entry.with_suffix(".lock")):
        kept = load_entry(entry)
        if kept is None or kept["identity"] != identity:
            kept = {"identity": identity, "checksums": dict(_checksums(file))}
            save_entry(entry, kept)
    return dict(kept["checksums"])


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    """Without a cache that can be written, each rank reads every file."""
    with ExitStack() as stack:
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            fcntl.flock(stack.enter_context(path.open("a")), fcntl.LOCK_EX)
        yield


def _checksums(file: Path) -> Iterator[tuple[str, int]]:
    with file.open("rb") as opened:
        if file.suffix == ".safetensors":
            header = json.loads(opened.read(int.from_bytes(opened.read(8), "little")))
            header.pop("__metadata__", None)
            base, extents = opened.tell(), {name: entry["data_offsets"] for name, entry in header.items()}
        else:
            base, extents = 0, {file.name: [0, file.stat().st_size]}
        for name, (start, stop) in sorted(extents.items(), key=lambda pair: pair[1]):
            opened.seek(base + start)
            checksum = 0
            for place in range(start, stop, _READ_BYTES):
                checksum = zlib.crc32(opened.read(min(stop - place, _READ_BYTES)), checksum)
            yield name, checksum
