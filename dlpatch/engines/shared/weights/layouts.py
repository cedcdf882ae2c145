"""Passes a checkpoint's tensors to an engine's loader in the form that it gets right."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from torch import Tensor

__all__ = ["with_inputs_first", "with_mixtrals_names", "with_wide_norms"]

_HIDDEN_AXIS = {"experts.gate_up_proj": 1, "experts.down_proj": 2}
_MIXTRALS_NAMES = {"mlp": "block_sparse_moe", "gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}


def with_inputs_first(name: str, tensor: Tensor, hidden_size: int) -> Tensor:
    """Returns stacked experts as [experts, inputs, outputs], and any other tensor as it is."""
    axis = _HIDDEN_AXIS.get(".".join(name.split(".")[-2:]))
    return tensor if axis is None or tensor.shape[axis] == hidden_size else tensor.transpose(1, 2)


def with_mixtrals_names(weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """Gives Mixtral's experts their published names, where a quantiser has saved those of transformers 5."""
    for name, tensor in weights:
        yield ".".join(_MIXTRALS_NAMES.get(part, part) for part in name.split(".")), tensor


def with_wide_norms(weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """Passes the weights of norms on in float32, for a loader that computes with them."""
    return ((name, tensor.float() if "norm" in name else tensor) for name, tensor in weights)
