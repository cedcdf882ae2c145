"""Copies from the host that do not wait for the device."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

__all__ = ["staged", "upload", "without_pinning"]

# The types of device whose vendor has no pinned memory.
_unpinned_types = {"cpu", "meta"}


def without_pinning(device_type: str) -> None:
    """Declares that such a device has no pinned memory, so that its copies go through ordinary memory."""
    _unpinned_types.add(device_type)


def staged(values: Tensor | Sequence[Any], device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Returns `values` on the host, ready for a copy to `device` with `non_blocking=True`.

    A copy from ordinary memory waits for all the work before it, so this is pinned memory. It is new, so
    the caller may change `values` at once. torch keeps it from other uses until the copy is over.
    """
    host = values if isinstance(values, Tensor) else torch.tensor(values, dtype=dtype, device="cpu")
    if device.type in _unpinned_types:
        return host.to(dtype or host.dtype)
    return torch.empty(host.shape, dtype=dtype or host.dtype, device="cpu", pin_memory=True).copy_(host)


def upload(values: Tensor | Sequence[Any], device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Returns numbers, or a tensor of the host, on `device`. On the host, a tensor is not copied."""
    return staged(values, device, dtype).to(device, non_blocking=device.type not in _unpinned_types)
