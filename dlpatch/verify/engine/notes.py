"""The files in which an engine's workers write down what they run."""

from __future__ import annotations

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from dlpatch.verify.sketches import WIDTH
from dlpatch.verify.tolerance import Array

__all__ = ["PROBE_VARIABLE", "Notes"]

#: Holds the engine, the folder of the notes, and the number of layers to trace, as JSON.
PROBE_VARIABLE = "_DLPATCH_VERIFY"


class Notes:
    """Each process appends to files of its own in one folder."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def write(self, kind: str, value: object) -> None:
        self._append(kind, json.dumps(value).encode() + b"\n")

    def write_layer(self, layer: int, sketch: Array) -> None:
        self._append(f"layer{layer}", sketch.tobytes())

    def read(self, kind: str) -> list[Any]:
        """Returns the notes of one process. All ranks run the same steps."""
        return [value for path in self._paths(kind)[:1] for value in _values(path)]

    def read_all(self, kind: str) -> list[Any]:
        return [value for path in self._paths(kind) for value in _values(path)]

    def read_layers(self, count: int) -> Array | None:
        """Returns one rank's sketches as [layers, rows, 2, width], or None unless every layer has some."""
        paths = [first.with_suffix(f".layer{i}") for first in self._paths("layer0")[:1] for i in range(count)]
        if not paths or not all(path.exists() for path in paths):
            return None
        layers = [np.fromfile(path, np.float32) for path in paths]
        # The engine may have been stopped in the middle of a step.
        size = min(map(len, layers)) // (2 * WIDTH) * (2 * WIDTH)
        return np.stack([layer[:size].reshape(-1, 2, WIDTH) for layer in layers])

    def _paths(self, kind: str) -> list[Path]:
        return sorted(self._folder.glob(f"*.{kind}"))

    def _append(self, kind: str, data: bytes) -> None:
        # A rank on another host has no such folder.
        with suppress(FileNotFoundError), open(self._folder / f"{os.getpid()}.{kind}", "ab") as file:
            file.write(data)


def _values(path: Path) -> list[Any]:
    # What follows the last newline is still being written.
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]]
