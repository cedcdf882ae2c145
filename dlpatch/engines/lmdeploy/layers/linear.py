"""Linear layers."""

from __future__ import annotations

from functools import cache
from typing import Any

import torch
from lmdeploy.pytorch.backends.linear import LinearImpl
from torch import Tensor

from dlpatch.engines.shared.context import Context
from dlpatch.engines.shared.quantised.packing import PackedLinear
from dlpatch.kernels import contracts

__all__ = ["Linear"]


class Linear(LinearImpl):
    #: Takes the place of the weight, if the checkpoint quantises the layer.
    packing: PackedLinear | None = None

    def __init__(
        self,
        context: Context,
        in_features: int,
        out_features: int,
        bias: bool = True,
        dtype: torch.dtype | None = None,
    ) -> None:
        # The shape comes from the weight, which may be tied to another or padded after this call.
        self._kernel = cache(
            lambda dtype, shape: context.build(
                contracts.Linear,
                contracts.LinearSpec(dtype=dtype, out_features=shape[0], in_features=shape[1]),
            )
        )

    def forward(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        all_reduce: bool = False,
        group: Any = None,
        rank: int = 0,
        scatter_size: list[int] | None = None,
    ) -> Tensor:
        if self.packing is None:
            output = self._kernel(weight.dtype, weight.shape)(x, weight, bias)
        else:
            output = self.packing.project(x, bias)
        if all_reduce:
            torch.distributed.all_reduce(output, group=group)
        return output
