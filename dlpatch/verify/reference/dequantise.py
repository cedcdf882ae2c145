"""Turns a quantised checkpoint into float weights, which transformers can run on the host.

It shares no code with the adapters' loaders, so a fault in those shows as a difference.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from safetensors.torch import load_file
from torch import Tensor

from dlpatch.verify.model.checkpoint import Checkpoint

__all__ = ["FORMATS", "Dequantised", "dequantise"]

FORMATS = ("awq", "compressed_tensors", "modelslim", "smooth_quant")

# The shift of each of the eight outputs that share a word of AWQ.
_AWQ_SHIFTS = (0, 16, 4, 20, 8, 24, 12, 28)


@dataclass(frozen=True)
class Dequantised:
    weights: dict[str, Tensor]
    #: The layers that round their inputs to int8 when they run quantised.
    int8_layers: list[str]


def dequantise(checkpoint: Checkpoint, dtype: torch.dtype) -> Dequantised:
    tensors: dict[str, Tensor] = {}
    for file in checkpoint.weight_files:
        path = checkpoint.folder / file
        is_safe = checkpoint.is_safetensors
        tensors |= load_file(path) if is_safe else torch.load(path, map_location="cpu", weights_only=True)

    int8_layers = []
    for name in list(tensors):
        layer, _, kind = name.rpartition(".")
        if kind == "qweight":
            parts = (tensors.pop(f"{layer}.{part}") for part in ("qweight", "qzeros", "scales"))
            tensors[f"{layer}.weight"] = _from_awq(*parts).to(dtype)
        elif kind == "weight" and tensors[name].dtype == torch.int8:
            scale = tensors.pop(
                f"{layer}.weight_scale" if f"{layer}.weight_scale" in tensors else f"{layer}.scale"
            )
            offset = tensors.pop(f"{layer}.weight_offset", torch.zeros(1))
            tensors[name] = ((tensors[name].float() - offset.view(-1, 1)) * scale.float().view(-1, 1)).to(
                dtype
            )
            int8_layers.append(layer)
    return Dequantised(tensors, int8_layers)


def _from_awq(words: Tensor, zero_words: Tensor, scales: Tensor) -> Tensor:
    shifts = torch.tensor(_AWQ_SHIFTS, dtype=torch.int32)
    levels, zeros = ((packed[..., None] >> shifts & 15).flatten(1) for packed in (words, zero_words))
    groups = levels.unflatten(0, (len(scales), -1))
    weights: Tensor = (groups - zeros[:, None]) * scales.float()[:, None]
    return weights.flatten(0, 1).T.contiguous()
