"""Finds the host synchronisations inside the forward pass of a decode step, in any engine.

A pass is the outermost call of a torch module. It is a decode pass if it ran fused attention, and every
sequence in that had one new token.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from pathlib import Path
from types import FrameType

import torch
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.utils.hooks import RemovableHandle

from dlpatch.vendors.ascend.simulator.counts import DECODE_PASSES, DECODE_SYNCS, Counts

__all__ = ["Passes"]

_NOT_THE_CALLER = (str(Path(__file__).parent), str(Path(torch.__file__).parent))


class _Pass(threading.local):
    def __init__(self) -> None:
        self.module: object = None
        self.decodes: list[bool] = []
        self.syncs: list[str] = []
        self.waits_before = 0


class Passes:
    def __init__(self, counts: Counts, host_waits: Callable[[], int]) -> None:
        self._counts = counts
        self._host_waits = host_waits
        self._pass = _Pass()

    def watch(self) -> list[RemovableHandle]:
        return [
            register_module_forward_pre_hook(self._enter),
            register_module_forward_hook(self._leave, always_call=True),
        ]

    def attended(self, decode: bool) -> None:
        if self._pass.module is not None:
            self._pass.decodes.append(decode)

    def synchronised(self) -> None:
        if self._pass.module is not None:
            self._pass.syncs.append(_caller())

    def _enter(self, module: object, arguments: object) -> None:
        current = self._pass
        if current.module is None:
            current.module, current.waits_before = module, self._host_waits()
            current.decodes, current.syncs = [], []

    def _leave(self, module: object, arguments: object, result: object) -> None:
        current = self._pass
        if current.module is not module:
            return
        current.module = None
        if current.decodes and all(current.decodes):
            self._counts.add(DECODE_PASSES)
            waits = ["a wait for a stream, an event or a value"] * (self._host_waits() - current.waits_before)
            for place in current.syncs + waits:
                self._counts.add(DECODE_SYNCS)
                self._counts.add(f"sync at {place}")


def _caller() -> str:
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code.co_filename.startswith(_NOT_THE_CALLER):
        frame = frame.f_back
    return "an unknown place" if frame is None else f"{frame.f_code.co_filename[-200:]}:{frame.f_lineno}"
