"""Dense and quantised linear layers."""

from __future__ import annotations

from functools import cache
from typing import Any

import torch
from lmdeploy.pytorch.backends.awq_modules import LinearW4A16Impl
from lmdeploy.pytorch.backends.linear import LinearImpl
from lmdeploy.pytorch.backends.qmodules import LinearW8A8Impl
from torch import Tensor

from dlpatch.engines.lmdeploy.support import SUPPORT
from dlpatch.engines.shared.context import Context
from dlpatch.engines.shared.layers.quantised import unpack_awq
from dlpatch.kernels import contracts

__all__ = ["AwqLinear", "Linear", "W8A8Linear"]


def _reduce(output: Tensor, all_reduce: bool, group: Any) -> Tensor:
    if all_reduce:
        torch.distributed.all_reduce(output, group=group)
    return output


class Linear(LinearImpl):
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
        return _reduce(self._kernel(weight.dtype, weight.shape)(x, weight, bias), all_reduce, group)


class W8A8Linear(LinearW8A8Impl):
    def __init__(
        self,
        context: Context,
        in_features: int,
        out_features: int,
        bias: bool = True,
        dtype: torch.dtype = torch.float16,
        quant_dtype: torch.dtype | None = torch.int8,
    ) -> None:
        if quant_dtype not in (None, torch.int8):
            SUPPORT.require("fp8")
            SUPPORT.refuse_op(f"a linear layer in {quant_dtype}")
        spec = contracts.LinearSpec(dtype=dtype, in_features=in_features, out_features=out_features)
        self._kernel = context.build(contracts.W8A8Linear, spec)

    def update_weights(self, weight: Tensor, scale: Tensor, bias: Tensor | None = None) -> tuple[Any, ...]:
        self._packed = self._kernel.prepare(weight.data, scale.data.flatten())
        return weight.new_empty(0), scale.new_empty(0), bias

    def forward(
        self,
        x: Tensor,
        weight: Tensor,
        scale: Tensor,
        bias: Tensor | None = None,
        all_reduce: bool = False,
        group: Any = None,
    ) -> Tensor:
        return _reduce(self._kernel(x, self._packed, bias), all_reduce, group)


class AwqLinear(LinearW4A16Impl):
    def __init__(
        self,
        context: Context,
        in_features: int,
        out_features: int,
        w_bit: int,
        group_size: int,
        bias: bool = False,
        dtype: torch.dtype | None = None,
    ) -> None:
        spec = contracts.W4A16Spec(
            dtype=dtype or torch.float16,
            in_features=in_features,
            out_features=out_features,
            group_size=group_size,
        )
        self._kernel = context.build(contracts.W4A16Linear, spec)

    def update_weights(
        self, qweight: Tensor, scales: Tensor, qzeros: Tensor, bias: Tensor | None = None
    ) -> tuple[Any, ...]:
        self._packed = self._kernel.prepare(*unpack_awq(qweight.data, qzeros.data, scales.data))
        return qweight.new_empty(0), scales.new_empty(0), qzeros.new_empty(0), bias

    def forward(
        self,
        x: Tensor,
        qweight: Tensor,
        scales: Tensor,
        qzeros: Tensor,
        bias: Tensor | None = None,
        all_reduce: bool = False,
        group: Any = None,
    ) -> Tensor:
        return _reduce(self._kernel(x, self._packed, bias), all_reduce, group)
