"""The op contracts on MetaX's libraries."""

from __future__ import annotations

from typing import Any

from dlpatch.kernels.op import Op
from dlpatch.vendors.maca.kernels import attention, dense, moe, quantised, quantised_experts

__all__ = ["KERNELS"]

KERNELS: tuple[type[Op[Any]], ...] = (
    *dense.KERNELS,
    *attention.KERNELS,
    *moe.KERNELS,
    *quantised.KERNELS,
    *quantised_experts.KERNELS,
)
