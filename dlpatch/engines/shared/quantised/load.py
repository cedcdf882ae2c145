"""One model's side of a quantised checkpoint, for its first load and for later ones."""

from __future__ import annotations

import json
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from dlpatch.checkpoints.checkpoint import Checkpoint, Loaded
from dlpatch.engines.shared.context import Context
from dlpatch.engines.shared.quantised.at_load import matrix_class
from dlpatch.engines.shared.quantised.lazy import LazyWeight
from dlpatch.engines.shared.quantised.matrix import Matrix
from dlpatch.engines.shared.quantised.packing import PackedExperts, PackedLinear, Packing
from dlpatch.engines.shared.quantised.sources import Source, unpacked
from dlpatch.engines.shared.quantised.widening import widened_layers
from dlpatch.engines.shared.weights.layouts import with_mixtrals_names
from dlpatch.errors import CheckpointError
from dlpatch.kernels.contracts import ExpertsSpec
from dlpatch.kernels.layouts import restore_layouts

__all__ = ["QuantisedLoad", "packing_of"]

Weights = Iterable[tuple[str, Tensor]]


def packing_of(layer: torch.nn.Module) -> Any:
    """Returns a layer's `PackedLinear` or `PackedExperts`, or None if its weights are float."""
    return layer._modules.get("quantised")


class QuantisedLoad:
    """Name the layers whose weights hold their place, pass the tensors through `stream`, and call `finish`.

    `WeightCheck` does the last two. Then each layer has either its float weights, or a `packing_of`.
    `ranks` is the number of devices that share the model.
    """

    def __init__(self, checkpoint: Checkpoint, context: Context, dtype: torch.dtype, ranks: int) -> None:
        self.checkpoint = checkpoint
        self._context, self._dtype = context, dtype
        self._widened = widened_layers(checkpoint, context, dtype, ranks)
        self._layers: list[_Expected] = []
        self._matrix = matrix_class(checkpoint.description, context)
        config = json.loads((checkpoint.files.folder / "config.json").read_bytes())
        self._is_mixtral = config.get("model_type") == "mixtral"

    def expect_linear(self, name: str, layer: torch.nn.Module, weight: Tensor) -> None:
        pack = partial(PackedLinear, self._context)
        self._layers.append(_Expected(name, layer, [weight], pack, self._matrix))

    def expect_experts(
        self,
        name: str,
        layer: torch.nn.Module,
        weights: tuple[Tensor, Tensor],
        spec: ExpertsSpec,
        one_by_one: bool,
        interleaved: bool = False,
    ) -> None:
        """`weights` are gate_up and down, as `Experts` takes them. `PackedExperts` explains `one_by_one`.

        If the loader leaves gates and values `interleaved`, they are packed with the gates first.
        """

        def pack(gate_up: Matrix, down: Matrix) -> Packing:
            gate_up.is_interleaved = interleaved
            return PackedExperts(self._context, gate_up, down, spec, one_by_one)

        self._layers.append(_Expected(name, layer, weights, pack, self._matrix))

    def stream(self, weights: Weights) -> Iterator[tuple[str, Tensor]]:
        """Turns the checkpoint's tensors into those of the float model, for the engine's loader."""
        tensors = self._as_floats(weights)
        return with_mixtrals_names(tensors) if self._is_mixtral else tensors

    def _as_floats(self, weights: Weights) -> Iterator[tuple[str, Tensor]]:
        for name, value in self.checkpoint.gather(weights):
            if isinstance(value, Loaded):
                yield name, LazyWeight.of(Source(value, value.layer in self._widened), self._dtype)
            else:
                yield name, value

    def finish(self) -> None:
        """Packs each layer that has all of its weights. The others wait for a later call."""
        self._layers = [layer for layer in self._layers if layer.finish()]
        unpacked.cache_clear()

    def serve_updates(self, model: Any) -> None:
        """Makes the model's `load_weights` take the checkpoint's tensors from now on, in any number of calls.

        Packed tensors keep their memory, unless a kernel has rearranged them.
        """
        load_weights = model.load_weights

        def update(weights: Weights, *args: Any, **kwargs: Any) -> Any:
            if isinstance(weights, Sequence):
                # A tensor may wait here for a later call, and its sender may by then reuse the buffer.
                weights = [(name, tensor.to("cpu", copy=True)) for name, tensor in weights]
            result = load_weights(self.stream(weights), *args, **kwargs)
            self.finish()
            return result

        model.load_weights, model.dlpatch_quantised_load = update, self

    def drop_waiting(self) -> list[str]:
        """Forgets the layers of which an update has brought only a part, and returns their names."""
        return [*self.checkpoint.drop_waiting(), *(it.name for it in self._layers if it.drop_waiting())]

    def end_update(self) -> None:
        """Raises `CheckpointError` if an update has brought only a part of a layer, and drops that part."""
        if names := self.drop_waiting():
            raise CheckpointError(
                f"The update has only some of the tensors of {', '.join(names[:6])}, which keep their old "
                "weights. A quantised layer needs all of its tensors, and all parts that the engine fuses."
            )


class _Expected:
    def __init__(
        self,
        name: str,
        layer: torch.nn.Module,
        weights: Iterable[Tensor],
        pack: Callable[..., Packing],
        matrix: Callable[..., Matrix],
    ) -> None:
        self.name, self._layer, self._pack = name, layer, pack
        self._matrices = [matrix(weight, self._pack_early) for weight in weights]
        self._thread = threading.get_ident()

    def finish(self) -> bool:
        """Returns False for a layer that has turned out to be float."""
        matrices = self._matrices
        if any(matrix.has_pieces for matrix in matrices):
            if all(matrix.is_complete() for matrix in matrices):
                self._replace_packing()
        elif packing_of(self._layer) is None and all(matrix.has_floats for matrix in matrices):
            for matrix in matrices:
                matrix.release()
            return False
        return True

    def drop_waiting(self) -> bool:
        waits = any(matrix.has_pieces or matrix.has_floats for matrix in self._matrices)
        for matrix in self._matrices:
            matrix.clear()
        return waits

    def _pack_early(self) -> None:
        # This frees the checkpoint's tensors. A loader's other threads are not bound to the device.
        if threading.get_ident() == self._thread and all(it.is_all_quantised for it in self._matrices):
            self._replace_packing()

    def _replace_packing(self) -> None:
        old, new = packing_of(self._layer), self._pack(*self._matrices)
        for matrix in self._matrices:
            matrix.clear()
        if old is None:
            self._layer.add_module("quantised", new)
            return
        olds, news = list(old.parameters()), list(new.parameters())
        if [(it.shape, it.dtype) for it in olds] != [(it.shape, it.dtype) for it in news]:
            raise CheckpointError(
                f"The new weights of {self.name} are packed in other shapes than the old ones, which stay. "
                "Start the engine again with the new checkpoint."
            )
        restore_layouts()
        for target, source in zip(olds, news, strict=True):
            target.data.copy_(source)
