"""Finds the parts of a parameter that a loader did not write, by marks that are put there before it runs.

A fused parameter is filled by whole rows, columns or experts. So it is enough to mark the start of each row
and of each column, which is about a thousandth of a real model. It does not matter how the loader writes,
and padding that it sets to zero counts as written.
"""

from __future__ import annotations

import torch
from torch import Tensor

__all__ = ["mark", "unwritten_part"]

# Every 16-bit format holds it exactly, and no trained weight comes near it.
_FLOAT_MARK = -49152.0


def mark(parameter: Tensor) -> None:
    """Overwrites some values of a parameter that is about to be loaded."""
    for strip, _ in _strips(parameter):
        strip.fill_(_mark_for(parameter))


def unwritten_part(parameter: Tensor) -> str | None:
    """Returns the part that still has its marks, as an index such as `[256:384]`, or "" for all of it."""
    marked = {
        axis: (strip.cpu() == _mark_for(parameter)).all(-1 if axis == -2 else -2)
        for strip, axis in _strips(parameter)
    }
    if not any(flags.any() for flags in marked.values()):
        return None
    if all(flags.all() for flags in marked.values()):
        return ""
    if parameter.dim() > 2:
        entries = torch.stack([flags.flatten(1).any(1) for flags in marked.values()]).any(0)
        return f"[{', '.join(map(str, entries.nonzero().flatten().tolist()))}]"
    axis, flags = next((axis, flags) for axis, flags in marked.items() if flags.any() and not flags.all())
    lines = flags.nonzero().flatten().tolist()
    return f"[{':, ' if axis == -1 and parameter.dim() == 2 else ''}{lines[0]}:{lines[-1] + 1}]"


def _strips(parameter: Tensor) -> list[tuple[Tensor, int]]:
    """Returns the starts of all rows and those of all columns, each with the axis that numbers them."""
    if parameter.is_meta or not parameter.numel() or parameter.dtype == torch.bool:
        return []
    matrix = torch.atleast_2d(parameter.data)
    # A quantised value can be anything, so only eight bytes in a row make a mark.
    depth = 1 if _takes_float_mark(parameter) else 8 // parameter.element_size()
    return [
        (matrix.narrow(across, 0, depth), along)
        for along, across in ((-2, -1), (-1, -2))
        if matrix.shape[across] >= depth
    ]


def _takes_float_mark(parameter: Tensor) -> bool:
    return parameter.is_floating_point() and parameter.element_size() > 1


def _mark_for(parameter: Tensor) -> float:
    if _takes_float_mark(parameter):
        return _FLOAT_MARK
    return int.from_bytes(b"\x60" * parameter.element_size(), "little")
