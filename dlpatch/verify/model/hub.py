"""Fetches a model from the Hugging Face hub. It names each file, since some mirrors cannot list."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path

from dlpatch.checkpoints.description import MODELSLIM_FILE
from dlpatch.env import logger
from dlpatch.errors import ConfigurationError
from dlpatch.verify.model.checkpoint import INDEX_FILES, SINGLE_FILES, Checkpoint

__all__ = ["Repository"]

_OPTIONAL_FILES = (
    *("generation_config.json", "tokenizer.json", "tokenizer_config.json", "tokenizer.model"),
    *("special_tokens_map.json", "added_tokens.json", "vocab.json", "merges.txt", "tiktoken.model"),
    *("chat_template.jinja", "chat_template.json", "preprocessor_config.json", "processor_config.json"),
    *("video_preprocessor_config.json", "quantize_config.json", "quant_config.json"),
)
# Older releases of ModelSlim put one of these in the names of their files.
_SCHEMES = ("w8a8", "w8a8_dynamic", "w8a8_mix", "w8a16", "w4a8_dynamic", "w4a16")
_DESCRIPTIONS = (MODELSLIM_FILE, *(f"quant_model_description_{scheme}.json" for scheme in _SCHEMES))
_MODELSLIM_STEMS = ("quant_model_weights", *(f"quant_model_weight_{scheme}" for scheme in _SCHEMES))
_OWN_CLASS = re.compile(r'"(\w+)\.[A-Z]\w*"')
_RELATIVE_IMPORT = re.compile(r"^\s*from \.(\w+) import", re.MULTILINE)


class Repository:
    """One model on the hub. Its files go to the hub's usual cache. Raises `ConfigurationError`."""

    def __init__(self, name: str, revision: str | None) -> None:
        self._name, self._revision = name, revision

    def describe(self, with_code: bool) -> Checkpoint:
        """Fetches the config, the tokenizer and the index, or the weights if they are one file."""
        logger.info("fetching %s", self._name)
        folder = self._fetch("config.json").parent
        for name in _OPTIONAL_FILES:
            self._fetch_if_there(name)
        if with_code:
            configs = [path for path in folder.glob("*config.json") if '"auto_map"' in path.read_text()]
            self._fetch_code({name for path in configs for name in _OWN_CLASS.findall(path.read_text())})
        any(map(self._fetch_if_there, _DESCRIPTIONS))
        candidates = _weight_files(Checkpoint(folder))
        if not any(map(self._fetch_if_there, candidates)):
            raise ConfigurationError(
                f"{self._name} has no weights: none of {', '.join(candidates)} is there."
            )
        return Checkpoint(folder)

    def fetch_all(self, names: Iterable[str]) -> None:
        for name in names:
            self._fetch(name)

    def _fetch_code(self, modules: set[str]) -> None:
        seen: set[str] = set()
        while waiting := modules - seen:
            seen |= waiting
            for path in filter(None, (self._fetch_if_there(f"{module}.py") for module in waiting)):
                modules = modules | set(_RELATIVE_IMPORT.findall(path.read_text()))

    def _fetch(self, name: str) -> Path:
        try:
            return self._download(name)
        except Exception as error:
            raise self._failure(name, error) from error

    def _fetch_if_there(self, name: str) -> Path | None:
        from huggingface_hub.errors import EntryNotFoundError

        try:
            return self._download(name)
        except Exception as error:
            # A mirror may answer without the header that tells a missing file from a missing repository.
            status = getattr(getattr(error, "response", None), "status_code", None)
            if isinstance(error, EntryNotFoundError) or status in (403, 404):
                return None
            raise self._failure(name, error) from error

    def _download(self, name: str) -> Path:
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download(self._name, name, revision=self._revision))

    def _failure(self, name: str, error: Exception) -> ConfigurationError:
        cause = next(iter(str(error).strip().splitlines()), "")
        return ConfigurationError(
            f"There is no folder {self._name}, and its {name} cannot be fetched from the hub "
            f"({type(error).__name__}: {cause}). Check the name, HF_TOKEN and HF_ENDPOINT, or give a folder."
        )


def _weight_files(checkpoint: Checkpoint) -> list[str]:
    """Returns the names that the index or the one file of weights may have, the likeliest first."""
    description, stems = checkpoint.description, []
    if description and description.format == "modelslim":
        stems = list(_MODELSLIM_STEMS)
    elif description and (stem := description.settings.get("model_file_base_name")):
        stems = [stem]
    own = [f"{stem}.safetensors{ending}" for stem in stems for ending in (".index.json", "")]
    return [*own, INDEX_FILES[0], SINGLE_FILES[0], INDEX_FILES[1], SINGLE_FILES[1]]
