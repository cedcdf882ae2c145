"""What the installed release of torch_mlu_ops can do. Its ops gain parameters from release to release."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from functools import cache

import torch_mlu_ops as tmo

from dlpatch.kernels.ops.activation import Activation

__all__ = ["ACTIVATIONS", "takes", "unsupported_activation"]

#: The `act_mode` of each activation, and its further arguments.
ACTIVATIONS: Mapping[Activation, tuple[str, Mapping[str, str]]] = {
    "silu": ("silu", {}),
    "gelu": ("gelu", {"gelu_approximate": "none"}),
    "gelu_tanh": ("gelu", {"gelu_approximate": "tanh"}),
}


@cache
def takes(op: str, parameter: str) -> bool:
    return parameter in inspect.signature(getattr(tmo, op)).parameters


def unsupported_activation(op: str, activation: Activation) -> str | None:
    if all(takes(op, parameter) for parameter in ACTIVATIONS[activation][1]):
        return None
    return f"in this torch_mlu_ops, {op} does not say which GELU it computes"
