"""Dual-batch overlap: while one half of a batch waits for an all-reduce, the other half computes.

Each half runs the whole model in a thread, and only one of them runs at a time. The first half is never
behind the second, so the second may read what the first writes to the cache. vLLM's own microbatch contexts
need CUDA streams. An asynchronous collective does the same on any backend.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch
import vllm.forward_context
from torch import Tensor

from dlpatch.engines.shared.context import Context

__all__ = ["Overlap", "is_overlapping", "let_other_half_run"]

_this_thread = threading.local()


def is_overlapping() -> bool:
    """Says whether this thread is running one half of a batch."""
    return getattr(_this_thread, "switch", None) is not None


def let_other_half_run() -> None:
    """Waits until the other half reaches its next all-reduce, or ends."""
    forward_context = vllm.forward_context.get_forward_context()
    _this_thread.switch.leave(_this_thread.half)
    _this_thread.switch.wait(_this_thread.half)
    # Both threads share this global.
    vllm.forward_context._forward_context = forward_context


class _Switch:
    """Lets one of the halves 0 and 1 run at a time."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._running_half = 0
        self._one_has_ended = False

    def wait(self, half: int) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._running_half == half or self._one_has_ended)

    def leave(self, half: int, has_ended: bool = False) -> None:
        with self._changed:
            self._running_half = 1 - half
            self._one_has_ended |= has_ended
            self._changed.notify_all()


class Overlap:
    """Runs two forward passes so that they overlap, and joins their hidden states."""

    def __init__(self, context: Context) -> None:
        device = context.device
        index = device.torch_device.index
        # Each thread has its own current device.
        set_device = None if device.is_host else lambda: device.api.set_device(index)
        self._second_thread = ThreadPoolExecutor(1, "dlpatch-overlap", initializer=set_device)

    def __call__(self, first: Callable[[], Tensor], second: Callable[[], Tensor]) -> Tensor:
        switch = _Switch()
        with vllm.forward_context.override_forward_context(None):
            second_result = self._second_thread.submit(_run_half, switch, 1, second)
            try:
                first_result = _run_half(switch, 0, first)
            finally:
                # This waits for the second half, also if the first one failed.
                second_result.exception()
        return torch.cat((first_result, second_result.result()))


def _run_half(switch: _Switch, half: int, forward: Callable[[], Tensor]) -> Tensor:
    _this_thread.switch, _this_thread.half = switch, half
    switch.wait(half)
    try:
        with torch.inference_mode():
            return forward()
    finally:
        _this_thread.switch = None
        switch.leave(half, has_ended=True)
