"""Redirecting an engine's uses of CUDA to the vendor's device, without changing `torch` for anyone else."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from dlpatch import DlpatchError
from dlpatch.engines.shared import active

__all__ = ["CudaMeansDevice", "TorchView"]


class _Marker:
    """A stream or an event. All work goes to the device's default stream, which keeps it in order.

    Nothing therefore needs waiting for, except by the host, and a copy to the host waits by itself.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None: ...

    def record(self, stream: object = None) -> None: ...

    def wait(self, stream: object = None) -> None: ...

    def wait_event(self, event: object) -> None: ...

    def wait_stream(self, stream: object) -> None: ...

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        active.context().device.synchronize()


class _Cuda:
    """The part of `torch.cuda` that has a meaning on every device."""

    Stream = Event = _Marker
    _current = _Marker()

    def current_stream(self, device: object = None) -> _Marker:
        return self._current

    def stream(self, stream: object) -> AbstractContextManager[None]:
        return nullcontext()

    def current_device(self) -> torch.device:
        return active.context().device.torch_device

    def set_device(self, index: int) -> None:
        if not active.context().device.is_host:
            active.context().device.bind(index)

    def synchronize(self, device: object = None) -> None:
        active.context().device.synchronize()

    def empty_cache(self) -> None:
        active.context().device.empty_cache()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise DlpatchError(f"This feature needs torch.cuda.{name}, which dlpatch does not support.")


class TorchView:
    """Stands for `torch` in one module of an engine. Only `cuda` differs."""

    cuda = _Cuda()

    def __getattr__(self, name: str) -> Any:
        value = getattr(torch, name)
        # Engines test `isinstance(x, torch.Tensor)` a hundred times a step. Functions may be patched later.
        if isinstance(value, type):
            setattr(self, name, value)
        return value


def _is_cuda(value: object) -> bool:
    return isinstance(value, str | torch.device) and str(value).partition(":")[0] == "cuda"


class CudaMeansDevice(TorchFunctionMode):
    """Inside it, and in this thread alone, tensors made on or moved to "cuda" go to the vendor's device.

    It slows every torch call, so it is for start-up.
    """

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if _is_cuda(kwargs.get("device")):
            kwargs = {**kwargs, "device": active.context().device.torch_device}
        elif func is torch.Tensor.cuda:
            return args[0].to(active.context().device.torch_device)
        elif func is torch.Tensor.to and len(args) > 1 and _is_cuda(args[1]):
            args = (args[0], active.context().device.torch_device, *args[2:])
        return func(*args, **kwargs)
