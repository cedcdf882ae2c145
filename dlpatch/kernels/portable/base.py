"""What the tier's kernels share on the host."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from dlpatch.kernels.op import Op

__all__ = ["COMPILER", "Portable", "Tile", "as_rows", "cdiv", "dense", "padded", "warps_for"]


@triton.jit
def _nothing() -> None:
    pass


_IS_INTERPRETED = not isinstance(_nothing, triton.JITFunction)
#: Names what runs the kernels.
COMPILER = f"{triton.__version__} (interpreter)" if _IS_INTERPRETED else str(triton.__version__)


class Portable(Op[Any]):
    """The first base of every kernel of the tier."""

    @classmethod
    def unsupported(cls, spec: Any) -> str | None:
        if _IS_INTERPRETED and spec.dtype is torch.bfloat16:
            return "Triton's interpreter cannot compute in bfloat16"
        return cls.too_large(spec)

    @classmethod
    def too_large(cls, spec: Any) -> str | None:
        """Returns the reason if a size of `spec` does not fit into one program."""
        return None


class Tile(NamedTuple):
    """One program's share of a product, and how many of its steps are loaded ahead."""

    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


def cdiv(count: int, step: int) -> int:
    return -(-count // step)


def padded(size: int, least: int = 1) -> int:
    """Rounds up to a power of two, which every axis of a tile must be."""
    return max(least, 1 << max(size - 1, 0).bit_length())


def warps_for(values: int) -> int:
    """Returns the warps for a program that holds that many values, a few vectors to a thread."""
    return min(max(values // 512, 1), 16)


def dense(x: Tensor) -> Tensor:
    """Returns x with a dense last axis."""
    return x if x.stride(-1) == 1 else x.contiguous()


def as_rows(x: Tensor) -> Tensor:
    """Returns [..., width] as a matrix with dense rows. It copies only where no view can do that."""
    return dense(x.reshape(-1, x.shape[-1]))
