"""Views of activations in the shapes that the native kernels take."""

from __future__ import annotations

import math

from torch import Tensor

__all__ = ["as_head_rows", "as_rows"]


def as_rows(x: Tensor) -> Tensor:
    """Returns [..., width] as [rows, width]."""
    return x if x.dim() == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def as_head_rows(x: Tensor) -> Tensor:
    """Returns [..., heads, width] as [rows, heads, width]. A slice of a fused projection is not copied."""
    if x.dim() < 3:
        return as_rows(x).unsqueeze(1)
    return x if x.dim() == 3 else x.flatten(0, -3)
