"""Pads the heads of a vision tower in its weights, for kernels that take one head size.

Each half of a head is padded separately, so rotary pairs stay half a head from each other. The zeros add
nothing to scores or outputs. Attention must keep the scale of the original size.
"""

from __future__ import annotations

from torch import Tensor
from torch.nn import functional

__all__ = ["pad_angles", "pad_heads"]


def pad_heads(weight: Tensor, axis: int, head_size: int, padded_size: int) -> Tensor:
    """Pads the heads along `axis`, which is 0 for a QKV weight or bias and 1 for the output projection."""
    halves = weight.movedim(axis, -1).unflatten(-1, (-1, head_size // 2))
    padded = functional.pad(halves, (0, (padded_size - head_size) // 2))
    return padded.flatten(-2).movedim(-1, axis).contiguous()


def pad_angles(angles: Tensor, padded_size: int) -> Tensor:
    """Pads cos or sin, of shape [tokens, head_size / 2], to fit the padded heads."""
    return functional.pad(angles, (0, padded_size // 2 - angles.shape[-1]))
