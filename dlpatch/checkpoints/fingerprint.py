"""Tells two checkpoints apart without reading them whole."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator
from pathlib import Path

from dlpatch.checkpoints.files import weight_files

__all__ = ["fingerprint"]

_SAMPLE_BYTES = 4096
_SAMPLES_OF_A_PICKLE = 1024


def fingerprint(folder: Path) -> str:
    """Returns a hash of config.json and of 4 KiB from the middle of every tensor.

    Copies of a checkpoint agree, wherever they lie. Two that differ only in a few rows may agree too.
    """
    config = folder / "config.json"
    stated = json.loads(config.read_bytes()) if config.exists() else {}
    whole = hashlib.sha256(json.dumps(stated, sort_keys=True).encode())
    for name, sample in sorted(each for file in weight_files(folder) for each in _samples(file)):
        whole.update(name.encode() + sample)
    return whole.hexdigest()[:16]


def _samples(file: Path) -> Iterator[tuple[str, bytes]]:
    with file.open("rb", buffering=0) as opened:
        if file.suffix == ".safetensors":
            header = json.loads(opened.read(int.from_bytes(opened.read(8), "little")))
            header.pop("__metadata__", None)
            base, extents = opened.tell(), {name: entry["data_offsets"] for name, entry in header.items()}
        else:
            base, step = 0, -(-file.stat().st_size // _SAMPLES_OF_A_PICKLE)
            extents = {f"{file.name}.{n}": (n * step, (n + 1) * step) for n in range(_SAMPLES_OF_A_PICKLE)}
        for name, (start, stop) in extents.items():
            size = min(stop - start, _SAMPLE_BYTES)
            opened.seek(base + (start + stop - size) // 2)
            yield name, hashlib.sha256(opened.read(size)).digest()
