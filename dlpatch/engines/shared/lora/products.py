"""What adapters add to a layer's result. Their factors are stacked, with one slot for each adapter."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from dlpatch.engines.shared.context import Context
from dlpatch.kernels.contracts import Lora, LoraSpec
from dlpatch.kernels.ops.lora import for_each_adapter

__all__ = ["Products", "add_to_heads", "of_embedding", "of_expert"]


class Products:
    """Calls the `lora` op, with a kernel for each shape of factors."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._kernels: dict[tuple[torch.Size, torch.Size], Lora] = {}

    def kernel(self, down: Tensor, up: Tensor) -> Lora:
        if (down.shape, up.shape) not in self._kernels:
            (slots, rank, inputs), outputs = down.shape, up.shape[1]
            spec = LoraSpec(
                dtype=down.dtype, slots=slots, rank=rank, in_features=inputs, out_features=outputs
            )
            self._kernels[down.shape, up.shape] = self._context.build(Lora, spec)
        return self._kernels[down.shape, up.shape]

    def __call__(self, x: Tensor, down: Tensor, up: Tensor, adapters: Tensor) -> Tensor:
        return self.kernel(down, up)(x.to(down.dtype), down, up, adapters)


def of_embedding(tokens: Tensor, down: Tensor, up: Tensor, adapters: Tensor) -> Tensor:
    """The first product is a lookup in `down`, which is [slots, rank, vocabulary]."""
    columns = down.index_select(2, tokens.clamp(0, down.shape[2] - 1)).permute(2, 0, 1)
    own = adapters.clamp(min=0)[:, None, None].expand(-1, 1, down.shape[1])
    return for_each_adapter(columns.gather(1, own)[:, 0], up, adapters).to(up.dtype)


def add_to_heads(y: Tensor, x: Tensor, first: Tensor, second: Tensor, adapters: Tensor) -> None:
    """Adds to y [tokens, heads, out] the product of x [tokens, heads, in] with each head's own factors.

    The factors are [slots, heads, out, in]. One that all heads share has 1 in place of their number.
    """
    for slot, (inner, outer) in enumerate(zip(first, second, strict=True)):
        change = x.transpose(0, 1).to(inner.dtype) @ inner.mT @ outer.mT
        y.copy_(torch.where(adapters[:, None, None] == slot, y + change.transpose(0, 1), y))


def of_expert(slot: int, downs: Sequence[Tensor], ups: Sequence[Tensor], x: Tensor, expert: int) -> Tensor:
    """The factors are [slots, experts, out, in], for each part of a projection. Experts may share one."""

    def times(x: Tensor, factors: Tensor) -> Tensor:
        return functional.linear(x.to(factors.dtype), factors[slot, expert % factors.shape[1]])

    return torch.cat([times(times(x, down), up) for down, up in zip(downs, ups, strict=True)], -1).to(x.dtype)
