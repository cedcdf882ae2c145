"""Tensors that transformers saves in another layout than the model's publisher did."""

from __future__ import annotations

from torch import Tensor

__all__ = ["with_inputs_first"]

_HIDDEN_AXIS = {"experts.gate_up_proj": 1, "experts.down_proj": 2}


def with_inputs_first(name: str, tensor: Tensor, hidden_size: int) -> Tensor:
    """Returns stacked experts as [experts, inputs, outputs], and any other tensor as it is."""
    axis = _HIDDEN_AXIS.get(".".join(name.split(".")[-2:]))
    return tensor if axis is None or tensor.shape[axis] == hidden_size else tensor.transpose(1, 2)
