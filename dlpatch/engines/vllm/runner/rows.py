"""Treats a model's inputs and outputs as tensors with a row for each token, as graphs and halves need."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from vllm.sequence import IntermediateTensors

__all__ = ["Joined", "mapped", "tensors"]


def mapped(inputs: Mapping[str, Any], function: Callable[[Tensor], Tensor]) -> dict[str, Any]:
    """Returns the inputs with `function` applied to the rows of each tensor."""

    def changed(name: str, value: Any) -> Any:
        if isinstance(value, IntermediateTensors):
            return IntermediateTensors({key: function(tensor) for key, tensor in value.tensors.items()})
        if not isinstance(value, Tensor):
            return value
        # Positions in space have a row for each axis.
        return function(value.T).T if name == "positions" and value.dim() > 1 else function(value)

    return {name: changed(name, value) for name, value in inputs.items()}


def tensors(inputs: Mapping[str, Any]) -> list[Tensor]:
    """Lists the tensors in the order in which `mapped` visits them."""
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    mapped(inputs, note)
    return found


class Joined:
    """Joins a model's outputs into one tensor, and takes such a tensor apart again."""

    def __init__(self) -> None:
        self._parts: list[tuple[torch.Size, torch.dtype]] = []
        self._is_for_next_stage = False

    def join(self, output: Any) -> Tensor:
        if isinstance(output, Tensor):
            return output
        self._is_for_next_stage = isinstance(output, IntermediateTensors)
        parts, self._structure = pytree.tree_flatten(output.tensors if self._is_for_next_stage else output)
        self._parts = [(part.shape[1:], part.dtype) for part in parts]
        return torch.cat([part.flatten(1) for part in parts], 1)

    def split(self, joined: Tensor) -> Any:
        if not self._parts:
            return joined
        columns = joined.split([shape.numel() for shape, _ in self._parts], 1)
        parts = [
            part.to(dtype).unflatten(1, shape).contiguous()
            for part, (shape, dtype) in zip(columns, self._parts, strict=True)
        ]
        output = pytree.tree_unflatten(parts, self._structure)
        return IntermediateTensors(output) if self._is_for_next_stage else output
