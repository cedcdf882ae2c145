"""Finds what a checkpoint says about its own quantisation. It needs no weights, and imports no torch."""

from __future__ import annotations

import json
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, NoReturn

from dlpatch.errors import CheckpointError, UnsupportedError

__all__ = [
    "MODELSLIM_FILE",
    "Description",
    "describe",
    "describe_folder",
    "format_named",
    "quantising_at_load",
]

MODELSLIM_FILE = "quant_model_description.json"
#: Older releases of ModelSlim put the scheme in the name.
_MODELSLIM_FILES = "quant_model_description*.json"
#: Older GPTQ, AWQ and ModelOpt quantisers wrote a file of their own, and left `config.json` as it was.
_OWN_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq", "hf_quant_config.json": "modelopt"}
#: A multimodal model may state the settings only in the config of its language model.
_LANGUAGE_MODELS = ("text_config", "llm_config", "language_config")
#: The other words that checkpoints and the engines' options have for each format.
_SYNONYMS = {
    "modelslim": ("ascend", "msmodelslim"),
    "compressed_tensors": ("w8a8_int8", "w8a8_fp8"),
    "gptq": ("gptq_marlin", "auto_gptq"),
    "awq": ("awq_marlin", "auto_awq"),
    "fp8": ("deepseek_v4_fp8", "fbgemm_fp8", "mxfp8"),
    "mxfp4": ("gpt_oss_mxfp4",),
    "smooth_quant": (),
}


def format_named(word: str) -> str | None:
    """Returns the format that a `quant_method`, or a value of `--quantization`, stands for."""
    word = word.strip().lower().replace("-", "_")
    return next((name for name, others in _SYNONYMS.items() if word == name or word in others), None)


@dataclass(frozen=True)
class Description:
    #: A key of `formats.READERS`.
    format: str
    settings: Mapping[str, Any]
    #: The name of the file that holds the settings.
    file: str
    #: For a float checkpoint, the scheme to which its layers are rounded while they load.
    at_load: str | None = None

    def refuse(self, what: str) -> NoReturn:
        raise UnsupportedError(
            f"This checkpoint's {self.file} has {what}, which dlpatch does not support. "
            "Choose another checkpoint."
        )

    def check_keys(self, known: Collection[str], settings: Mapping[str, Any] | None = None) -> None:
        """Refuses a setting that is not known and not empty, since it may change what the tensors mean."""
        for key, value in (self.settings if settings is None else settings).items():
            if value and key not in known and key != "quant_method":
                self.refuse(f"the unknown key {key}")

    def check_option(self, option: str | None, setting: str = "quantization") -> None:
        """Raises `UnsupportedError` if the user's value of the engine's `setting` names another format."""
        # vLLM's moe_wna16 only chooses its kernels. People also type ModelSlim's word for compressed-tensors.
        accepted = {"moe_wna16": ("awq", "gptq"), _SYNONYMS["modelslim"][0]: ("compressed_tensors",)}
        if option and self.format not in (format_named(option), *accepted.get(option.strip().lower(), ())):
            raise UnsupportedError(
                f"`{setting}` is {option}, but {self.file} says that the checkpoint's format is "
                f"{self.format}. Leave out `{setting}`: the format is read from the files."
            )


def describe(
    config: Mapping[str, Any], file_names: Iterable[str], read: Callable[[str], Any]
) -> Description | None:
    """Returns None for a float checkpoint. Raises `UnsupportedError` for an unknown format.

    `config` is the content of `config.json`. `read` parses another JSON file, or returns None without it.
    """

    def settings_in(name: str) -> Mapping[str, Any] | None:
        try:
            settings = read(name)
        except ValueError as error:
            raise CheckpointError(
                f"This checkpoint's {name} is not JSON ({error}). Download it again."
            ) from None
        if not isinstance(settings, Mapping | None):
            raise CheckpointError(f"This checkpoint's {name} holds no JSON object. Download it again.")
        return settings

    names = sorted(file_names)
    # ModelSlim comes first: it may leave the `quantization_config` of the FP8 model that it began with.
    for name in dict.fromkeys([MODELSLIM_FILE, *(name for name in names if fnmatch(name, _MODELSLIM_FILES))]):
        if settings := settings_in(name):
            return Description("modelslim", settings, name)
    for holder in (config, *(config.get(key) or {} for key in _LANGUAGE_MODELS)):
        if settings := holder.get("quantization_config") or holder.get("compression_config"):
            return _by_method(settings, "config.json", "modelslim" if "model_quant_type" in settings else "")
    for name, method in _OWN_FILES.items():
        if name in names and (settings := settings_in(name)):
            return _by_method(settings, name, method)
    return None


_at_load: ContextVar[tuple[Path, Description] | None] = ContextVar("at_load", default=None)


@contextmanager
def quantising_at_load(folder: Path, settings: Mapping[str, Any]) -> Iterator[None]:
    """In the block, that float checkpoint is read as one in FP8. `formats/at_load.py` has the settings."""
    token = _at_load.set((folder, Description("fp8_at_load", settings, "quantisation at load")))
    try:
        yield
    finally:
        _at_load.reset(token)


def describe_folder(folder: Path) -> Description | None:
    """Does what `describe` does, for a checkpoint in a local folder."""
    if (asked := _at_load.get()) and asked[0] == folder:
        return asked[1]

    def read(name: str) -> Any:
        return json.loads((folder / name).read_bytes()) if (folder / name).exists() else None

    return describe(read("config.json") or {}, (file.name for file in folder.iterdir()), read)


def _by_method(settings: Mapping[str, Any], file: str, default: str) -> Description:
    method = str(settings.get("quant_method") or default)
    description = Description(format_named(method) or "", settings, file)
    if not description.format:
        description.refuse(f"the quant_method {method!r}")
    return description
