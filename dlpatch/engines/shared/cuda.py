"""Redirects an engine's uses of CUDA to the vendor's device, without changing `torch` for anyone else."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from dlpatch.engines.shared.context import Context
from dlpatch.errors import UnsupportedError

__all__ = ["CudaMeansDevice", "TorchView"]


class _StreamOrEvent:
    """Stands in for a stream or an event. All work goes to the default stream, which keeps it in order.

    So only the host ever has to wait, and a copy to the host waits by itself.
    """

    _context: Context

    def __init__(self, *args: Any, **kwargs: Any) -> None: ...

    def record(self, stream: object = None) -> None: ...

    def wait(self, stream: object = None) -> None: ...

    def wait_event(self, event: object) -> None: ...

    def wait_stream(self, stream: object) -> None: ...

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        self._context.device.synchronize()


class _Cuda:
    """Offers the part of `torch.cuda` that has a meaning on every device."""

    def __init__(self, context: Context) -> None:
        self._context = context
        # They must be classes, because engines name them in annotations that Python evaluates.
        self.Stream = self.Event = type("StreamOrEvent", (_StreamOrEvent,), {"_context": context})
        self._current: _StreamOrEvent = self.Stream()

    def current_stream(self, device: object = None) -> _StreamOrEvent:
        return self._current

    def stream(self, stream: object) -> AbstractContextManager[None]:
        return nullcontext()

    def current_device(self) -> torch.device:
        return self._context.device.torch_device

    def set_device(self, index: int) -> None:
        if not self._context.device.is_host:
            self._context.device.bind(index)

    def synchronize(self, device: object = None) -> None:
        self._context.device.synchronize()

    def empty_cache(self) -> None:
        self._context.device.empty_cache()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise UnsupportedError(
            f"This feature needs torch.cuda.{name}, which dlpatch does not support. Switch the feature off."
        )


class TorchView:
    """Stands in for `torch` in one module of an engine. Only `cuda` differs."""

    def __init__(self, context: Context) -> None:
        self.cuda = _Cuda(context)

    def __getattr__(self, name: str) -> Any:
        value = getattr(torch, name)
        # Classes are kept, because engines look up `torch.Tensor` a hundred times a step. Functions are not,
        # because they may be patched later.
        if isinstance(value, type):
            setattr(self, name, value)
        return value


def _is_cuda(value: object) -> bool:
    return isinstance(value, str | torch.device) and str(value).partition(":")[0] == "cuda"


class CudaMeansDevice(TorchFunctionMode):
    """Puts tensors that are made on "cuda", or moved there, on the vendor's device.

    It acts in the block and in this thread only. It slows every torch call, so it is for start-up.
    """

    def __init__(self, context: Context) -> None:
        super().__init__()
        self._context = context

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if _is_cuda(kwargs.get("device")):
            kwargs = {**kwargs, "device": self._context.device.torch_device}
        elif func is torch.Tensor.cuda:
            return args[0].to(self._context.device.torch_device)
        elif func is torch.Tensor.to and len(args) > 1 and _is_cuda(args[1]):
            args = (args[0], self._context.device.torch_device, *args[2:])
        return func(*args, **kwargs)
