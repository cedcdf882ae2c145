"""Turns `--model` and `--layers` into a folder that both sides can load."""

from __future__ import annotations

import re
from collections.abc import Callable
from pathlib import Path

from dlpatch.env import logger
from dlpatch.errors import ConfigurationError
from dlpatch.vendors.cpu import host
from dlpatch.verify.model.checkpoint import Checkpoint
from dlpatch.verify.model.cut import cut, kept_tensors
from dlpatch.verify.model.hub import Repository

__all__ = ["obtain"]

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
# float32 weights, and a tenth more for the activations of the long prompt.
_BYTES_PER_WEIGHT = 4.4


def obtain(
    model: str,
    layers: int | None,
    scratch: Path,
    revision: str | None = None,
    with_code: bool = False,
    count_weights: Callable[[Checkpoint], int] = Checkpoint.count_weights,
) -> tuple[Checkpoint, int]:
    """Returns the checkpoint to run, and how many layers the whole model has. Raises `ConfigurationError`."""
    path, repository = Path(model).expanduser(), None
    if path.is_dir():
        whole = Checkpoint(path.absolute())
    elif path.exists():
        raise ConfigurationError(f"{model} is a file. Give --model the folder that has config.json.")
    elif _HUB_NAME.fullmatch(model):
        repository = Repository(model, revision)
        whole = repository.describe(with_code)
    else:
        raise ConfigurationError(f"There is no folder {model}. Give --model a folder, or a name on the hub.")

    if layers is not None and not 1 <= layers <= whole.layers:
        raise ConfigurationError(f"--layers is {layers}. Choose from 1 to this model's {whole.layers}.")
    if layers is None or layers == whole.layers:
        if repository is not None:
            _check_memory(_fewest_weights(whole), whole.layers)
            repository.fetch_all(whole.weight_files)
        chosen = whole
    else:
        if repository is not None:
            repository.fetch_all(sorted(set(kept_tensors(whole, layers).values())))
        logger.info("cutting the model to %d of its %d layers", layers, whole.layers)
        # Engines guess some settings from the model's name.
        chosen = cut(whole, layers, scratch / (path.resolve().name or "model"))
    _check_memory(count_weights(chosen), chosen.layers)
    return chosen, whole.layers


def _fewest_weights(checkpoint: Checkpoint) -> int:
    """Returns what the index tells, so that a model which is far too large is not downloaded first."""
    metadata = checkpoint.read_json(checkpoint.index_file).get("metadata") if checkpoint.index_file else None
    return int((metadata or {}).get("total_size", 0)) // 4


def _check_memory(weights: int, layers: int) -> None:
    needed, free = weights * _BYTES_PER_WEIGHT, host.memory()[0]
    if needed > free:
        # The embedding and the head do not shrink.
        fitting = int(0.8 * layers * free / needed)
        remedy = f"Try --layers {max(1, fitting)}." if layers > 1 else "Use a host with more memory."
        raise ConfigurationError(
            f"transformers needs at least {needed / 2**30:.1f} GiB of the host's memory to run {layers} "
            f"layers of this model in float32, and {free / 2**30:.1f} GiB are free. {remedy}"
        )
