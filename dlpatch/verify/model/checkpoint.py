"""Reads a checkpoint's config, and the names and sizes of its tensors."""

from __future__ import annotations

import json
import math
from functools import cached_property
from pathlib import Path
from typing import Any

from dlpatch.checkpoints.description import Description, describe_folder
from dlpatch.errors import ConfigurationError

__all__ = ["INDEX_FILES", "SINGLE_FILES", "Checkpoint", "read_header", "text_config"]

#: The usual names, in the order in which loaders prefer them.
INDEX_FILES = ("model.safetensors.index.json", "pytorch_model.bin.index.json")
SINGLE_FILES = ("model.safetensors", "pytorch_model.bin")

_TEXT_CONFIGS = ("text_config", "llm_config", "language_config")
_LAYER_COUNTS = ("num_hidden_layers", "n_layer", "num_layers", "n_layers")
_LARGEST_HEADER = 100 << 20


class Checkpoint:
    """A model's folder. Raises `ConfigurationError` for a file that is missing or cannot be read."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        if not (folder / "config.json").is_file():
            raise ConfigurationError(
                f"{folder} has no config.json. Give --model a checkpoint in transformers' format."
            )
        self.config = self.read_json("config.json")

    def read_json(self, name: str) -> dict[str, Any]:
        try:
            return dict(json.loads((self.folder / name).read_bytes()))
        except (OSError, ValueError, TypeError) as error:
            raise ConfigurationError(f"Cannot read {self.folder / name}: {error}.") from None

    @property
    def layers_key(self) -> str:
        """The key of the text config that counts the decoder's layers."""
        for key in _LAYER_COUNTS:
            if isinstance(text_config(self.config).get(key), int):
                return key
        raise ConfigurationError(f"{self.folder / 'config.json'} does not say how many layers the model has.")

    @property
    def layers(self) -> int:
        return int(text_config(self.config)[self.layers_key])

    @cached_property
    def description(self) -> Description | None:
        """None for a float checkpoint. Raises `UnsupportedError` for an unknown format."""
        return describe_folder(self.folder)

    @property
    def quantisation(self) -> str | None:
        return self.description.format if self.description else None

    @cached_property
    def index_file(self) -> str | None:
        others = sorted(path.name for path in self.folder.glob("*.safetensors.index.json"))
        # A quantiser may have copied the float model's index, beside its own index or its one file.
        names = (*reversed(others), *INDEX_FILES) if self.description else (*INDEX_FILES, *others)
        found = (name for name in names if (self.folder / name).is_file())
        return next((name for name in found if not self._is_outranked(name)), None)

    def _is_outranked(self, index: str) -> bool:
        if not any(self.folder.glob("*.safetensors")):
            return False
        listed = set(self.read_json(index).get("weight_map", {}).values())
        is_stale = self.description is not None and not any((self.folder / file).exists() for file in listed)
        return is_stale or index == INDEX_FILES[-1]

    @cached_property
    def weight_files(self) -> list[str]:
        if self.index_file:
            return sorted(set(self.file_of.values()))
        for pattern in (SINGLE_FILES[0], "*.safetensors", SINGLE_FILES[1]):
            if files := sorted(path.name for path in self.folder.glob(pattern)):
                return files
        raise ConfigurationError(f"{self.folder} has no weights, such as {SINGLE_FILES[0]}.")

    @property
    def is_safetensors(self) -> bool:
        return all(name.endswith(".safetensors") for name in self.weight_files)

    @cached_property
    def file_of(self) -> dict[str, str]:
        """The file of each tensor. With an index it opens no weights, which may not be fetched yet."""
        if self.index_file:
            return dict(self.read_json(self.index_file).get("weight_map", {}))
        return {name: file for file in self.weight_files for name in read_header(self.folder / file)[0]}

    def count_weights(self) -> int:
        """Counts those of a float checkpoint."""
        if not self.is_safetensors:
            return sum((self.folder / file).stat().st_size for file in self.weight_files) // 2
        headers = (read_header(self.folder / file)[0] for file in self.weight_files)
        return sum(math.prod(entry["shape"]) for header in headers for entry in header.values())


def text_config(config: dict[str, Any]) -> dict[str, Any]:
    """Returns the part of a config that describes the decoder."""
    return next((config[key] for key in _TEXT_CONFIGS if isinstance(config.get(key), dict)), config)


def read_header(path: Path) -> tuple[dict[str, Any], dict[str, str], int]:
    """Returns a safetensors file's tensors by name, its metadata, and the offset of its data."""
    try:
        with path.open("rb") as file:
            size = int.from_bytes(file.read(8), "little")
            tensors = dict(json.loads(file.read(min(size, _LARGEST_HEADER))))
        metadata = tensors.pop("__metadata__", None) or {}
        end = max((entry["data_offsets"][1] for entry in tensors.values()), default=0)
        if path.stat().st_size >= 8 + size + end:
            return tensors, metadata, 8 + size
    except OSError as error:
        raise ConfigurationError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, TypeError, KeyError):
        pass
    raise ConfigurationError(f"{path} is not a whole safetensors file. Download it again.")
