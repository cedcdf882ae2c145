"""Memory for one graph's intermediate results."""

from __future__ import annotations

import ctypes
import weakref
from collections import defaultdict

import torch
from torch import Tensor

__all__ = ["Pool"]


class Pool:
    """Lends tensors at fixed addresses, and lends a buffer again once the captured code has dropped it.

    A replay repeats the capture's order, so each layer can use the memory that the last one left in cache.
    """

    def __init__(self) -> None:
        self._buffers: dict[int, Tensor] = {}
        self._free: dict[int, list[int]] = defaultdict(list)

    def owns(self, storage: torch.UntypedStorage) -> bool:
        return storage.data_ptr() in self._buffers

    def lend(self, like: Tensor) -> Tensor:
        """Returns an uninitialised tensor with the shape, strides and dtype of `like`."""
        if like.numel() == 0:
            return like
        span = 1 + sum((size - 1) * stride for size, stride in zip(like.shape, like.stride(), strict=True))
        size = span * like.element_size()
        free = self._free[size]
        if not free:
            buffer = torch.empty(size, dtype=torch.uint8, device="cpu")
            self._buffers[buffer.data_ptr()] = buffer
            free.append(buffer.data_ptr())
        address = free.pop()
        # The loan lives as long as any view of the tensor does. Its finaliser keeps the buffer for that long.
        loan = (ctypes.c_char * size).from_address(address)
        weakref.finalize(loan, _give_back, free, self._buffers[address])
        return torch.frombuffer(loan, dtype=like.dtype).as_strided(like.shape, like.stride())

    def alias(self, tensor: Tensor) -> Tensor:
        """Returns a view that keeps the memory alive, but not on loan, and ignores later changes of shape."""
        buffer = self._buffers.get(tensor.untyped_storage().data_ptr())
        if buffer is None:
            return tensor.detach()
        return buffer.view(tensor.dtype).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def _give_back(free: list[int], buffer: Tensor) -> None:
    free.append(buffer.data_ptr())
