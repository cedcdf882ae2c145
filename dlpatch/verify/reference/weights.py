"""Turns a quantised checkpoint into float weights, which transformers can run on the host."""

from __future__ import annotations

from dataclasses import dataclass, field
from math import prod
from pathlib import Path

import torch
from torch import Tensor

from dlpatch.checkpoints.checkpoint import Checkpoint, Loaded
from dlpatch.verify.reference.rounding import Inputs

__all__ = ["Dequantised", "count_weights", "dequantise"]


@dataclass(frozen=True)
class Dequantised:
    weights: dict[str, Tensor] = field(default_factory=dict)
    #: How each module rounds its inputs to int8, if it does.
    inputs: dict[str, Inputs] = field(default_factory=dict)


def dequantise(checkpoint: Checkpoint, dtype: torch.dtype) -> Dequantised:
    plain, files = Dequantised(), checkpoint.files
    for name, value in checkpoint.gather((name, files.read(name)) for name in files.headers):
        if not isinstance(value, Loaded):
            plain.weights[name] = value
            continue
        layer, weight = value.layer, value.unpack()
        module, matrix = layer.stored.module, weight.dequantised().reshape(layer.shape).to(dtype)
        plain.weights[name] = matrix.mT.contiguous() if layer.is_transposed else matrix
        if weight.bias is not None:
            plain.weights[f"{module}.bias"] = weight.bias
        # An engine multiplies MLA's queries and results by this matrix, and never the latent.
        if weight.op.rounds_inputs and not module.endswith("kv_b_proj"):
            plain.inputs[module] = Inputs(weight.op, weight.input_rounding)
    return plain


def count_weights(folder: Path) -> int:
    """Returns how many weights transformers holds while it loads. Raises what the reader raises."""
    checkpoint = Checkpoint.open(folder)
    assert checkpoint is not None
    shapes = {name: header.shape for name, header in checkpoint.files.headers.items()}
    for name, layer in checkpoint.layers.items():
        for role in (*layer.stored.taken, *layer.stored.spare):
            shapes.pop(f"{layer.stored.module}.{role}", None)
        shapes[name] = layer.shape
    # It copies the experts into stacks.
    return sum(prod(shape) * (2 if ".experts." in name else 1) for name, shape in shapes.items())
