"""Simulated device memory, seen as CPU tensors without a copy."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from weakref import WeakSet

import torch
from torch import Tensor

__all__ = ["CPU", "at_address", "is_nz", "nz_storages", "on_host"]

CPU = torch.device("cpu")

#: The storages whose values a card would keep in tiles.
nz_storages: WeakSet[torch.UntypedStorage] = WeakSet()

_FIRST_ADDRESS = 4096
_ADDRESS_SPACE = 1 << 52


@cache
def _address_space(dtype: torch.dtype) -> Tensor:
    # One tensor over every address makes a view a single `as_strided`, the cheapest way there is.
    storage = torch._C._construct_storage_from_data_pointer(_FIRST_ADDRESS, CPU, _ADDRESS_SPACE)
    with torch.inference_mode(False):
        return torch.empty(0, dtype=dtype, device=CPU).set_(storage)


def at_address(address: int, dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int]) -> Tensor:
    if not address:
        return torch.empty(shape, dtype=dtype, device=CPU)
    return _address_space(dtype).as_strided(shape, strides, (address - _FIRST_ADDRESS) // dtype.itemsize)


def on_host(tensor: Tensor) -> Tensor:
    """Returns a CPU view of `tensor`. It does not keep `tensor` alive, and must never be resized."""
    return at_address(tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())


def is_nz(tensor: Tensor) -> bool:
    return bool(nz_storages) and tensor.untyped_storage() in nz_storages
