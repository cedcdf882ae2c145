"""The tensors in a checkpoint's files, known by their headers."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from pickle import UnpicklingError

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from dlpatch.errors import CheckpointError

__all__ = ["FLOATS", "Files", "Header", "weight_files"]

#: The dtypes of tensors that are not quantised, in the words of safetensors.
FLOATS = ("BF16", "F16", "F32", "F64")
_NAMES = {
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.float32: "F32",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.int32: "I32",
    torch.int64: "I64",
}


@dataclass(frozen=True)
class Header:
    file: Path
    dtype: str
    shape: tuple[int, ...]


class Files:
    """The weights in a folder. Raises `CheckpointError` if a file is missing, cut short or damaged."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.headers: dict[str, Header] = {}
        for file in weight_files(folder):
            try:
                self.headers.update(_headers(file))
            except (SafetensorError, OSError, RuntimeError, UnpicklingError, EOFError) as error:
                raise CheckpointError(
                    f"{file} cannot be read ({error}){_contents(file)}. Download the file again."
                ) from None

    def read(self, name: str) -> Tensor:
        """Returns a tensor on the host."""
        file = self.headers[name].file
        if file.suffix != ".safetensors":
            return _load_pickled(file)[name]
        with safe_open(file, "pt") as tensors:  # type: ignore[no-untyped-call,unused-ignore]
            return tensors.get_tensor(name)  # type: ignore[no-any-return]


def _indexes(folder: Path) -> Iterator[dict[str, str]]:
    """Yields the file of each tensor, from each index."""
    for index in sorted(folder.glob("*.safetensors.index.json"), reverse=True):
        try:
            yield dict(json.loads(index.read_bytes())["weight_map"])
        except (ValueError, KeyError, TypeError) as error:
            raise CheckpointError(f"{index} is no index of tensors ({error!r}). Download it again.") from None


def weight_files(folder: Path) -> list[Path]:
    for index in _indexes(folder):
        files = sorted({folder / name for name in index.values()})
        # A quantiser may have copied the float model's index, which then names no file that is here.
        if any(file.exists() for file in files):
            return files
    files = sorted(folder.glob("*.safetensors")) or sorted(folder.glob("pytorch_model*.bin"))
    if not files:
        raise CheckpointError(
            f"{folder} has no safetensors file. The weights of a quantised checkpoint must be in a local "
            "folder or on a model hub."
        )
    return files


def _contents(file: Path) -> str:
    for index in _indexes(file.parent):
        if names := [name for name, holder in index.items() if holder == file.name]:
            return f". It should hold {len(names)} tensors, from {min(names)} to {max(names)}"
    return ""


def _load_pickled(file: Path) -> dict[str, Tensor]:
    return dict(torch.load(file, map_location="cpu", mmap=True, weights_only=True))


def _headers(file: Path) -> dict[str, Header]:
    if file.suffix != ".safetensors":
        tensors = _load_pickled(file).items()
        return {
            name: Header(file, _NAMES.get(it.dtype, str(it.dtype)), tuple(it.shape)) for name, it in tensors
        }
    with safe_open(file, "pt") as opened:  # type: ignore[no-untyped-call,unused-ignore]
        slices = {name: opened.get_slice(name) for name in opened.keys()}  # noqa: SIM118
        return {name: Header(file, it.get_dtype(), tuple(it.get_shape())) for name, it in slices.items()}
