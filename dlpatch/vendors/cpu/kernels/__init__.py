"""The op contracts on the native library."""

from __future__ import annotations

from typing import Any

from dlpatch.kernels.op import Op
from dlpatch.vendors.cpu.kernels import (
    attention,
    dense,
    moe,
    quantised,
    recurrent,
    rounded,
    sampling,
    shards,
    sparse,
)

__all__ = ["KERNELS"]

KERNELS: tuple[type[Op[Any]], ...] = (
    *dense.KERNELS,
    *attention.KERNELS,
    *rounded.KERNELS,
    *sparse.KERNELS,
    *shards.KERNELS,
    *recurrent.KERNELS,
    *moe.KERNELS,
    *quantised.KERNELS,
    *sampling.KERNELS,
)
