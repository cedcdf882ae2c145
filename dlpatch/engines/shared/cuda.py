"""Redirects an engine's uses of CUDA to the vendor's device, without changing `torch` for anyone else."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from dlpatch.engines.shared.context import Context
from dlpatch.errors import UnsupportedError
from dlpatch.kernels.transfer import staged

__all__ = [
    "AcceleratorView",
    "CopiesWithoutWaiting",
    "CudaMeansDevice",
    "CudaView",
    "TorchView",
    "new_event",
    "on_stream",
]


class _StreamOrEvent:
    """Stands in for a stream or an event on a device that has none, where all work is done in order.

    So only the host ever has to wait, and a copy to the host waits by itself.
    """

    def __init__(self, context: Context) -> None:
        self._context, self._recorded = context, 0.0

    def record(self, stream: object = None) -> None:
        self._recorded = time.perf_counter()

    def elapsed_time(self, end: _StreamOrEvent) -> float:
        """Returns milliseconds, as torch's events do."""
        return 1000 * (end._recorded - self._recorded)

    def record_event(self) -> _StreamOrEvent:
        return self

    def wait(self, stream: object = None) -> None: ...

    def wait_event(self, event: object) -> None: ...

    def wait_stream(self, stream: object) -> None: ...

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        self._context.device.synchronize()


def new_event(context: Context, *args: Any, **kwargs: Any) -> Any:
    """Returns an event of the vendor's device, or a stand-in if it has no streams."""
    return (
        context.device.api.Event(*args, **kwargs) if context.capabilities.streams else _StreamOrEvent(context)
    )


def _new_stream(context: Context, *args: Any, **kwargs: Any) -> Any:
    return (
        context.device.api.Stream(*args, **kwargs)
        if context.capabilities.streams
        else _StreamOrEvent(context)
    )


def on_stream(context: Context, stream: object) -> AbstractContextManager[Any]:
    """Makes the stream the current one in a block."""
    return context.device.api.stream(stream) if context.capabilities.streams else nullcontext()


def _class_that_calls(make: Callable[..., Any], context: Context) -> type:
    # Engines name these in annotations that Python evaluates, perhaps before the device may be opened.
    return type("StreamOrEvent", (), {"__new__": lambda cls, *args, **kwargs: make(context, *args, **kwargs)})


class CudaView:
    """Offers the part of `torch.cuda` that has a meaning on every device."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._has_streams = context.capabilities.streams
        self._only_stream = _StreamOrEvent(context)
        self.Stream = _class_that_calls(_new_stream, context)
        self.Event = _class_that_calls(new_event, context)

    def current_stream(self, device: object = None) -> Any:
        return self._context.device.api.current_stream() if self._has_streams else self._only_stream

    def default_stream(self, device: object = None) -> Any:
        return self._context.device.api.default_stream() if self._has_streams else self._only_stream

    def stream(self, stream: object) -> AbstractContextManager[Any]:
        return on_stream(self._context, stream)

    def current_device(self) -> torch.device:
        return self._context.device.torch_device

    def set_device(self, index: int) -> None:
        if not self._context.device.is_host:
            self._context.device.bind(index)

    def synchronize(self, device: object = None) -> None:
        self._context.device.synchronize()

    def empty_cache(self) -> None:
        self._context.device.empty_cache()

    def get_memory_info(self, device: object = None) -> tuple[int, int]:
        return self._context.device.memory()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise UnsupportedError(
            f"This feature needs torch.cuda.{name}, which dlpatch does not support. Switch the feature off."
        )


class TorchView:
    """Stands in for `torch` in one module of an engine. Only `cuda` differs."""

    def __init__(self, context: Context) -> None:
        self.cuda = CudaView(context)

    def __getattr__(self, name: str) -> Any:
        value = getattr(torch, name)
        # Classes are kept, because engines look up `torch.Tensor` a hundred times a step. Functions are not,
        # because they may be patched later.
        if isinstance(value, type):
            setattr(self, name, value)
        return value


class AcceleratorView(TorchView):
    """Also stands in for torch's generic streams, events and `accelerator`, which the host lacks."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.accelerator, self.Stream, self.Event = self.cuda, self.cuda.Stream, self.cuda.Event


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


class CopiesWithoutWaiting(TorchFunctionMode):
    """Makes `tensor.to(device)` and `tensor.cpu()` go through pinned memory, and return at once.

    What is copied to the host in the block is valid only after a wait for the current stream.
    """

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.Tensor.cpu:
            return args[0].to("cpu", non_blocking=True)
        if (
            func is torch.Tensor.to
            and args[0].is_cpu
            and len(args) == 2
            and isinstance(args[1], torch.device)
        ):
            return func(staged(args[0], args[1]), args[1], **{**kwargs, "non_blocking": True})
        return func(*args, **kwargs)
