"""Every kernel of the Triton tier. Importing this imports Triton."""

from __future__ import annotations

from typing import Any

from dlpatch.kernels.op import Op
from dlpatch.kernels.portable import activation, cache, norm, rotary, routing
from dlpatch.kernels.portable.attention import indexer
from dlpatch.kernels.portable.attention import ops as attention
from dlpatch.kernels.portable.products import ops as products
from dlpatch.kernels.portable.recurrent import conv, delta, scan

__all__ = ["KERNELS"]

_MODULES = activation, attention, cache, conv, delta, indexer, norm, products, rotary, routing, scan
KERNELS: tuple[type[Op[Any]], ...] = tuple(kernel for module in _MODULES for kernel in module.KERNELS)
