"""Weights in NZ, the tiled layout that the matrix units read."""

from __future__ import annotations

import torch
import torch_npu
from torch import Tensor

from dlpatch.kernels.layouts import note_rearranged

__all__ = ["in_nz"]

_ND, _NZ = 2, 29
_TILE_ROWS, _TILE_BYTES = 16, 32


def in_nz(weight: Tensor) -> Tensor:
    """Casts a weight in place, unless that has been done. One that does not fill its tiles stays as it is."""
    rows, columns = weight.shape[-2:]
    is_whole = weight.is_contiguous() and weight.nbytes == weight.untyped_storage().nbytes()
    if rows % _TILE_ROWS or columns * weight.itemsize % _TILE_BYTES or not is_whole:
        return weight
    if torch.ops.npu.get_npu_format(weight) != _NZ:
        # Otherwise torch_npu only warns, and leaves the layout.
        torch.get_device_module("npu").config.allow_internal_format = True
        _cast(weight, _NZ)
    note_rearranged(weight, _to_plain)
    return weight


def _to_plain(weight: Tensor) -> None:
    _cast(weight, _ND)


@torch.inference_mode()
def _cast(weight: Tensor, layout: int) -> None:
    torch_npu.npu_format_cast_(weight, layout)
