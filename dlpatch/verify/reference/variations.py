"""Changes how transformers computes, for any architecture, by catching the torch functions that it calls."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

__all__ = ["ScaledAttention", "WideProducts"]

_PRODUCTS = {"linear", "matmul", "__matmul__", "mm", "bmm", "addmm", "baddbmm"}


class ScaledAttention(TorchFunctionMode):
    """Multiplies the attention scores of each position by that position's factor."""

    def __init__(self, factors: Tensor) -> None:
        super().__init__()
        self._factors = factors[:, None]

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        # A router's scores have fewer axes than [batch, heads, queries, keys].
        is_softmax = getattr(function, "__name__", "") == "softmax"
        if is_softmax and args and args[0].dim() == 4 and args[0].shape[2] == len(self._factors):
            args = (args[0] * self._factors, *args[1:])
        return function(*args, **(kwargs or {}))


class WideProducts(TorchFunctionMode):
    """Sums each product of matrices in the next wider type, and rounds the result.

    For 16 bits that is what a device does, and most hosts do it many times faster than their own 16-bit
    products. For float32, it shows how much the order of the sums matters.
    """

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        is_product = getattr(function, "__name__", "") in _PRODUCTS and "out" not in kwargs
        if not (is_product and args and args[0].is_floating_point()):
            return function(*args, **kwargs)
        wide = torch.float64 if args[0].dtype == torch.float32 else torch.float32

        def widen(value: Any) -> Any:
            return value.to(wide) if isinstance(value, Tensor) else value

        return function(*map(widen, args), **{key: widen(value) for key, value in kwargs.items()}).to(
            args[0].dtype
        )
