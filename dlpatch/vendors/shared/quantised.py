"""What the vendors' quantised linear layers share."""

from __future__ import annotations

from typing import TypeVar

import torch
from torch import Tensor

from dlpatch.kernels.contracts import LinearSpec, Packed, QuantisedLinear

__all__ = ["RowProduct", "offsets_of", "with_offsets"]

SpecT = TypeVar("SpecT", bound=LinearSpec)


class RowProduct(QuantisedLinear[SpecT]):
    """A first base for a kernel whose op takes a contiguous matrix that has rows."""

    #: Whether the op makes its input contiguous by itself.
    takes_strides = False

    def __call__(self, x: Tensor, packed: Packed, bias: Tensor | None = None) -> Tensor:
        shape = *x.shape[:-1], self.spec.out_features
        if not x.numel():
            return x.new_empty(shape)
        rows = x.reshape(-1, x.shape[-1])
        return self._multiply(rows if self.takes_strides else rows.contiguous(), packed, bias).view(shape)

    def _multiply(self, rows: Tensor, packed: Packed, bias: Tensor | None) -> Tensor:
        raise NotImplementedError


def offsets_of(zeros: Tensor, scales: Tensor, bits: int) -> Tensor:
    """Returns what each group's weights lack in a library that takes symmetric ones only."""
    return ((1 << bits - 1) - zeros.float()) * scales.float()


def with_offsets(product: Tensor, rows: Tensor, offsets: Tensor) -> Tensor:
    """Adds the offsets, [out, groups], to a symmetric product, by a small product of the groups' sums."""
    group_sums = rows.unflatten(1, (offsets.shape[1], -1)).sum(-1, dtype=torch.float32)
    return torch.addmm(product.float(), group_sums, offsets.t()).to(product.dtype)
