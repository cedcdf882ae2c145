"""Dual-batch overlap: while one half of a batch waits for an all-reduce, the other half computes.

Each half runs the whole model in a thread, and only one of them runs at a time. The first half is never
behind the second, so the second may read what the first writes to the cache. vLLM's own microbatch contexts
need CUDA streams; an asynchronous collective does the same on any backend.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import torch
import vllm.forward_context
from torch import Tensor

from dlpatch.engines.shared import active
from dlpatch.engines.vllm.runner.sequences import Part

_current = threading.local()


def halves(parts: list[Part]) -> tuple[list[Part], list[Part]]:
    """Splits between sequences, nearest the middle. A lone sequence is split itself."""
    if len(parts) == 1:
        (part,) = parts
        cut = len(part.tokens) // 2
        second = replace(part, start=part.start + cut, tokens=part.tokens[cut:])
        return [replace(part, tokens=part.tokens[:cut])], [second]
    middle = parts[-1].rows.stop / 2
    cut = min(range(1, len(parts)), key=lambda index: abs(parts[index].row - middle))
    return parts[:cut], parts[cut:]


def is_overlapping() -> bool:
    return getattr(_current, "turns", None) is not None


def let_other_half_run() -> None:
    context = vllm.forward_context.get_forward_context()
    _current.turns.hand_over(_current.half)
    _current.turns.wait(_current.half)
    # It is one global for both threads.
    vllm.forward_context._forward_context = context


class _Turns:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._turn = 0
        self._one_ended = False

    def wait(self, half: int) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._turn == half or self._one_ended)

    def hand_over(self, half: int, ended: bool = False) -> None:
        with self._changed:
            self._turn = 1 - half
            self._one_ended |= ended
            self._changed.notify_all()


class Overlap:
    def __init__(self) -> None:
        device = active.context().device
        index = device.torch_device.index
        # A thread has its own current device.
        bind = None if device.is_host else lambda: device.api.set_device(index)
        self._helper = ThreadPoolExecutor(1, "dlpatch-overlap", initializer=bind)

    def __call__(self, first: Callable[[], Tensor], second: Callable[[], Tensor]) -> Tensor:
        turns = _Turns()
        with vllm.forward_context.override_forward_context(None):
            other = self._helper.submit(_run_half, turns, 1, second)
            try:
                result = _run_half(turns, 0, first)
            finally:
                other.exception()
        return torch.cat((result, other.result()))


def _run_half(turns: _Turns, half: int, forward: Callable[[], Tensor]) -> Tensor:
    _current.turns, _current.half = turns, half
    turns.wait(half)
    try:
        with torch.inference_mode():
            return forward()
    finally:
        _current.turns = None
        turns.hand_over(half, ended=True)
