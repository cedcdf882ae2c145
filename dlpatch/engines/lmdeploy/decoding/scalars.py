"""Puts numbers on the device without a copy from the host, which would wait for the step."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

__all__ = ["FilledScalars"]


class FilledScalars(TorchFunctionMode):
    """Turns `tensor.new_tensor(number)` into a fill."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if func is torch.Tensor.new_tensor and len(args) == 2 and isinstance(args[1], float):
            return args[0].new_full((), args[1], **(kwargs or {}))
        return func(*args, **(kwargs or {}))
