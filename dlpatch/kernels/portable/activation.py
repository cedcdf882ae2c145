"""Gated activations."""

import triton
import triton.language as tl
from torch import Tensor

from dlpatch.kernels import contracts
from dlpatch.kernels.portable.base import Portable, as_rows, cdiv, padded
from dlpatch.kernels.portable.functions import activate

__all__ = ["KERNELS"]


@triton.jit
def _gate(
    x: tl.tensor, out: tl.tensor, x_stride: tl.tensor, SIZE: tl.constexpr, KIND: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    source, inside = x + row * x_stride + column, column < SIZE
    gates = tl.load(source, inside, 0.0).to(tl.float32)
    values = tl.load(source + SIZE, inside, 0.0).to(tl.float32)
    tl.store(out + row * SIZE + column, activate(gates, KIND) * values, inside)


class GatedActivation(Portable, contracts.GatedActivation):
    def __call__(self, x: Tensor) -> Tensor:
        size = x.shape[-1] // 2
        out, width = x.new_empty(*x.shape[:-1], size), min(padded(size), 1024)
        if out.numel():
            rows = as_rows(x)
            _gate[len(rows), cdiv(size, width)](rows, out, rows.stride(0), size, self.spec.activation, width)
        return out


KERNELS = (GatedActivation,)
