"""Packs quantised weights as native/runtime/weight_formats.h describes.

Every tensor has the experts on its first axis. A layout never depends on values, so that packs can be joined.
"""

from __future__ import annotations

from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

from dlpatch.errors import KernelError
from dlpatch.vendors.cpu import launch

__all__ = ["LARGEST_INTEGER_GROUP", "UNIT", "as_exponents", "in_panels", "pack_weight", "pack_zeros"]

_PANEL_ROWS, UNIT, LARGEST_INTEGER_GROUP = 16, 8, 1 << 16


@cache
def _layouts() -> dict[str, tuple[int, int]]:
    """Returns the bits and the run of each format."""
    lines = map(str.split, launch.table("weight_formats"))
    return {name.lower(): (int(bits), int(run)) for name, bits, run in lines}


def _cut(tensor: Tensor, axis: int, size: int) -> Tensor:
    """Splits an axis into pieces of `size`, and pads the last piece with zeros."""
    if missing := -tensor.shape[axis] % size:
        tensor = functional.pad(tensor, (0, 0) * (tensor.dim() - 1 - axis) + (0, missing))
    return torch.unflatten(tensor, axis, (tensor.shape[axis] // size, size))


def _two_a_byte(low: Tensor, high: Tensor) -> Tensor:
    return torch.add(low, high, alpha=16)


def in_panels(values: Tensor) -> Tensor:
    """Returns [experts, rows, ...] as [experts, panels, ..., rows of the panel]."""
    return _cut(values, 1, _PANEL_ROWS).movedim(2, -1).contiguous()


def pack_weight(format_name: str, weight: Tensor) -> Tensor:
    """Packs uint8 [experts, rows, inputs]."""
    bits, run = _layouts()[format_name]
    units = _cut(weight, 2, UNIT)
    if bits == 4:
        units = _two_a_byte(*units.chunk(2, -1))
    runs = units.contiguous().flatten(2)
    if run == 4:
        runs = (runs.clone() if runs.storage_offset() % run else runs).view(torch.int32)
    return in_panels(runs).view(torch.uint8).flatten(2)


def pack_zeros(format_name: str, zeros: Tensor) -> Tensor:
    """Packs uint8 [experts, rows, groups]."""
    bits, _ = _layouts()[format_name]
    return in_panels(_two_a_byte(*_cut(zeros, 2, 2).unbind(-1)) if bits == 4 else zeros)


def as_exponents(scales: Tensor) -> Tensor:
    """Returns powers of two as E8M0 bytes. Those that are too small for a normal float32 become zero."""
    bits = scales.float().contiguous().view(torch.int32)
    exponents = bits >> 23
    wrong = (exponents != 0) & ((bits < 0) | (bits != exponents << 23))
    if wrong.any():
        raise KernelError(
            f"The scales of FP4 weights must be powers of two, but one is {scales[wrong][0]:g}."
        )
    return exponents.to(torch.uint8)
