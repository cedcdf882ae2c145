"""A quantised checkpoint: which of its tensors make up which layer."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from dlpatch.checkpoints.cache import CacheQuantisation
from dlpatch.checkpoints.description import Description, describe_folder
from dlpatch.checkpoints.files import Files, Header
from dlpatch.checkpoints.formats import READERS
from dlpatch.checkpoints.formats.at_load import Fp8AtLoad
from dlpatch.checkpoints.layer import Layer, Stored
from dlpatch.checkpoints.weight import Weight

__all__ = ["Checkpoint", "Loaded"]

# No checkpoint names the last one. See `quantising_at_load`.
_READERS = READERS | {"fp8_at_load": Fp8AtLoad}
_QUANTISED_DTYPES = ("I8", "U8", "F8", "F4")


@dataclass(frozen=True, eq=False)
class Loaded:
    """A layer with its tensors, still as they are stored."""

    layer: Layer
    tensors: Mapping[str, Tensor]

    def unpack(self) -> Weight:
        with torch.device("cpu"):
            return self.layer.unpack({role: tensor.cpu() for role, tensor in self.tensors.items()})


class Checkpoint:
    """Reads the headers of the weights, and checks them against the description.

    Raises `CheckpointError` if the two disagree, and `UnsupportedError` for a key, a scheme or a tensor that
    the format's reader does not know.
    """

    def __init__(self, description: Description, folder: Path) -> None:
        self.description = description
        reader = _READERS[description.format](description)
        self.files = Files(folder)
        self.cache = CacheQuantisation(description, self.files)
        #: The tensors that are read from `files` by those who need them, and that `gather` leaves out.
        self.read_apart = self.cache.tensors | reader.of_drafter(self.files)
        self._renamed = reader.renamed(self.files.headers)
        self._dropped = {name for name in self._renamed.values() if name in self.files.headers}
        #: By the name of the float tensor that each stands for.
        self.layers: dict[str, Layer] = {}
        self._layer_of: dict[str, Layer] = {}
        self._waiting: dict[Layer, dict[str, Tensor]] = defaultdict(dict)
        modules: dict[str, dict[str, Header]] = defaultdict(dict, {name: {} for name in reader.listed()})
        for name, header in self.files.headers.items():
            if name not in self.read_apart and name not in self._renamed:
                module, _, role = name.rpartition(".")
                modules[module][role] = header
        for module, headers in modules.items():
            self._add(reader.layers(partial(Stored, module, headers, description.file)), module, headers)
        self._biased = {name.removesuffix(".bias") for name in self.files.headers if name.endswith(".bias")}

    @classmethod
    def open(cls, folder: Path) -> Checkpoint | None:
        """Returns None if the checkpoint in that local folder is not quantised."""
        description = describe_folder(folder)
        return cls(description, folder) if description else None

    def has_bias(self, module: str) -> bool:
        """Tells whether the module has a bias here. Smoothing gives one to layers that had none."""
        return module in self._biased and self.description.format == "modelslim"

    def add_aliases(self, rename: Callable[[str], Iterable[str]]) -> None:
        """Lets `has_bias` also take the engine's names, for a model that renames its modules."""
        self._biased |= {alias for name in self._biased for alias in rename(name)}

    def gather(self, tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor | Loaded]]:
        """Turns the checkpoint's tensors, in any order, into those that the float model has.

        A quantised layer comes once its last tensor has, which may be in a later call.
        """
        for name, tensor in tensors:
            if name in self.cache.tensors:
                self.cache.check_unchanged(name, tensor)
            if name in self._dropped or name in self.read_apart:
                continue
            if (layer := self._layer_of.get(name)) is None:
                yield self._renamed.get(name, name), tensor
                continue
            role, waiting = name.rpartition(".")[2], self._waiting[layer]
            if tuple(tensor.shape) != layer.stored.headers[role].shape:
                layer.stored.reject(f"a new {role} has the shape {list(tensor.shape)}", role)
            waiting[role] = tensor
            if len(waiting) == len(layer.stored.taken):
                yield from _with_bias(Loaded(layer, self._waiting.pop(layer)))

    def drop_waiting(self) -> list[str]:
        """Forgets the layers of which `gather` has seen only some tensors, and returns their names."""
        names = [layer.stored.module for layer in self._waiting]
        self._waiting.clear()
        return names

    def _add(self, layers: Iterable[Layer], module: str, headers: dict[str, Header]) -> None:
        known, is_linear = {"bias"}, False
        for layer in layers:
            stored, self.layers[layer.name] = layer.stored, layer
            self._layer_of |= {f"{module}.{role}": layer for role in stored.taken}
            self._dropped |= {f"{module}.{role}" for role in stored.spare}
            known.update(stored.taken, stored.spare)
            is_linear |= layer.role == "weight"
        for role in sorted(headers.keys() - known):
            stored = Stored(module, headers, self.description.file)
            if headers[role].dtype.startswith(_QUANTISED_DTYPES) and role == "weight":
                stored.reject(
                    f"its weight holds {headers[role].dtype} values, but has no scheme or no scales"
                )
            if is_linear:
                stored.refuse(f"the unknown tensor {role}", role)


def _with_bias(loaded: Loaded) -> Iterator[tuple[str, Tensor | Loaded]]:
    yield loaded.layer.name, loaded
    if "bias" in loaded.tensors:
        # The format has folded the bias into other tensors, and rounded it. That value counts.
        without = {role: tensor for role, tensor in loaded.tensors.items() if role != "bias"}
        bias = Loaded(loaded.layer, without).unpack().bias
        yield f"{loaded.layer.stored.module}.bias", loaded.tensors["bias"] * 0 if bias is None else bias
