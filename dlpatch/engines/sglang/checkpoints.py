"""Finds the description of a quantised checkpoint, and keeps it where SGLang's own code does not look."""

from __future__ import annotations

import copy
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dlpatch.checkpoints.description import Description, describe, describe_folder
from dlpatch.engines.sglang.support import SUPPORT

if TYPE_CHECKING:
    from dlpatch.checkpoints.checkpoint import Checkpoint

__all__ = [
    "describe_at_load",
    "describe_model",
    "description_of",
    "difference",
    "hiding_quantisation",
    "note_description",
]

_KEYS = ("quantization_config", "compression_config")
_HIDDEN = "dlpatch_quantisation"
_AT_LOAD = {"fp8": "fp8", "w8a8_fp8": "fp8", "w8a8_int8": "int8"}


def hiding_quantisation(config: Any) -> Any:
    """Returns a transformers config, or a copy of it, that looks like a float model's."""
    if not _stated(config):
        return config
    config, stated = copy.deepcopy(config), {}
    for fields, key in _stated(config):
        value = fields.pop(key)
        stated[key] = value if isinstance(value, dict) else value.to_dict()
    vars(config)[_HIDDEN] = stated
    return config


def _stated(config: Any) -> list[tuple[dict[str, Any], str]]:
    # The text config of a model with remote code may still be a dict.
    text = vars(config).get("text_config") or {}
    parts = (text if isinstance(text, dict) else vars(text), vars(config))
    return [(fields, key) for fields in parts for key in _KEYS if fields.get(key)]


def describe_model(model: str, revision: str | None, config: Any) -> Description | None:
    """Returns None for a float checkpoint. `config` comes from `hiding_quantisation`."""
    from huggingface_hub import snapshot_download

    folder, stated = Path(model), vars(config).get(_HIDDEN, {})
    if not folder.exists():
        folder = Path(snapshot_download(model, revision=revision, allow_patterns=["*quant*.json"]))
    files = {file.name: file for file in folder.glob("*quant*.json")}
    return describe(
        stated, files, lambda name: json.loads(files[name].read_bytes()) if name in files else None
    )


def describe_at_load(option: str) -> Description:
    """Returns what a value of `--quantization` asks of a float checkpoint."""
    if option not in _AT_LOAD:
        SUPPORT.refuse(
            f"quantising a float checkpoint to {option}",
            f"Choose one of {', '.join(_AT_LOAD)}, or a checkpoint that is quantised already.",
        )
    # No reader finds a quantised layer in float files, so any will do.
    return Description("fp8", {}, "`--quantization`", at_load=_AT_LOAD[option])


def note_description(model_config: object, description: Description | None) -> None:
    vars(model_config)[_HIDDEN] = description


def description_of(model_config: object) -> Description | None:
    """Returns what `note_description` was given for this `ModelConfig`."""
    return vars(model_config).get(_HIDDEN)


def difference(loaded: Checkpoint, folder: str) -> str | None:
    """Tells why the checkpoint in a local folder cannot update the weights of the loaded one."""
    from dlpatch.checkpoints.files import Files

    found = describe_folder(Path(folder))
    if loaded.description.at_load:
        if found:
            return "it is quantised already, and the loaded checkpoint is not"
    elif found != loaded.description:
        return f"its settings are not those of the loaded {loaded.description.file}"
    if loaded.cache.tensors:
        return "the scales of the cache are read only at the start"
    old, new = (
        {(name, header.dtype, header.shape) for name, header in files.headers.items()}
        for files in (loaded.files, Files(Path(folder)))
    )
    return f"the two differ in the presence, dtype or shape of {min(old ^ new)[0]}" if old != new else None
