"""Ties an output head to the embedding, or unties it, as transformers does."""

from __future__ import annotations

import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from dlpatch.engines.shared.weights import names
from dlpatch.env import logger

__all__ = ["is_tied", "repeats_embedding", "tie", "untie_own_head"]

# Two heads that differ mostly do so at once, and then the rest is not read from the disk.
_ROWS_AT_ONCE = 4096


def is_tied(config: Any) -> bool:
    """Tells whether the config, or that of its language model, says that the head is the embedding."""
    return any(getattr(part, "tie_word_embeddings", False) for part in _language_configs(config))


def untie_own_head(config: Any, list_files: Callable[[], Iterable[str]]) -> bool:
    """Unties the config if the checkpoint holds a head that is not its embedding, and tells whether it did.

    Call it before the model is built. The files are listed only for a tied config.
    """
    if not is_tied(config):
        return False
    tensors = _heads_and_embeddings(list(list_files()))
    heads = [name for name in tensors if names.is_head(name)]
    if not heads or len(heads) == len(tensors) or repeats_embedding(tensors):
        return False
    logger.warning(
        "The config says tie_word_embeddings, but the checkpoint's %s differs from its embedding. "
        "The model uses that head, as transformers does.",
        heads[0],
    )
    for part in _language_configs(config):
        part.tie_word_embeddings = False
    return True


def repeats_embedding(tensors: Mapping[str, Tensor]) -> bool:
    """Tells whether these tensors of a checkpoint include a head that is a copy of the embedding."""
    return any(
        _are_equal(tensors[head], tensors[embedding])
        for head in filter(names.is_head, tensors)
        for embedding in filter(names.is_embedding, tensors)
    )


def tie(model: torch.nn.Module, head_name: str) -> bool:
    """Puts the model's embedding in the place of that parameter. Returns False if it has none that fits."""
    shape = model.get_parameter(head_name).shape
    fitting = [
        weight
        for name, weight in model.named_parameters()
        if names.is_embedding(name) and weight.shape == shape
    ]
    if len(fitting) == 1:
        model.get_submodule(head_name.removesuffix(".weight")).weight = fitting[0]
    return len(fitting) == 1


def _language_configs(config: Any) -> Iterator[Any]:
    yield config
    for key in ("text_config", "llm_config", "language_config", "thinker_config"):
        part = getattr(config, key, None)
        if hasattr(part, "to_dict") and part is not config:
            yield from _language_configs(part)


def _heads_and_embeddings(files: list[str]) -> dict[str, Tensor]:
    """Maps those tensors into memory. Only a .bin file from before torch 1.6 has to be read."""
    from safetensors import safe_open

    def is_wanted(name: str) -> bool:
        return names.is_head(name) or names.is_embedding(name)

    tensors: dict[str, Tensor] = {}
    for file in files:
        if file.endswith(".safetensors"):
            with safe_open(file, framework="pt") as opened:
                tensors |= {name: opened.get_tensor(name) for name in filter(is_wanted, opened.keys())}
        else:
            state = torch.load(file, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
            tensors |= {name: state[name] for name in filter(is_wanted, state)}
    return tensors


def _are_equal(first: Tensor, second: Tensor) -> bool:
    dtype = min(first, second, key=Tensor.element_size).dtype
    pairs = zip(first.split(_ROWS_AT_ONCE), second.split(_ROWS_AT_ONCE), strict=True)
    return first.shape == second.shape and all(torch.equal(a.to(dtype), b.to(dtype)) for a, b in pairs)
