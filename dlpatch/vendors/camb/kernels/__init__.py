"""The op contracts on torch_mlu_ops."""

from __future__ import annotations

from typing import Any

from dlpatch.kernels.op import Op
from dlpatch.vendors.camb.kernels import attention, dense, moe, quantised

__all__ = ["KERNELS"]

KERNELS: tuple[type[Op[Any]], ...] = (*dense.KERNELS, *attention.KERNELS, *moe.KERNELS, *quantised.KERNELS)
