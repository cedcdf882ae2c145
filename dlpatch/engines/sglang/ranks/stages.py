"""What a stage of a pipeline takes from the stage before it, and gives to the next."""

from __future__ import annotations

from collections.abc import Mapping

from torch import Tensor

__all__ = ["Handover"]


class Handover:
    """Tensors with a row for each token, at addresses that all graphs of a stage share."""

    def __init__(self, most_rows: int) -> None:
        self._most_rows = most_rows
        self._buffers: dict[str, Tensor] = {}

    def put(self, tensors: Mapping[str, Tensor]) -> None:
        """Copies the tensors in. The first call takes the memory, and no graph records a first step."""
        if not self._buffers:
            self._buffers = {name: x.new_zeros(self._most_rows, *x.shape[1:]) for name, x in tensors.items()}
        # The scheduler sends notes of its own along, which the model does not read.
        for name, buffer in self._buffers.items():
            buffer[: len(tensors[name])] = tensors[name]

    def take(self, rows: int) -> dict[str, Tensor]:
        """Returns copies, because a model changes its inputs, and a send may outlast the next step."""
        return {name: buffer[:rows].clone() for name, buffer in self._buffers.items()}
