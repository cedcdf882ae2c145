"""The OpenMP runtime that torch has loaded. The kernels run on its threads."""

from __future__ import annotations

import ctypes
import os
import sys
from functools import cache
from typing import Any

__all__ = ["find", "stop_threads", "survive_fork"]

_PAUSE_SOFTLY = 1


def find(name: str) -> Any | None:
    """Returns the OpenMP function that torch would call, or None if torch is not loaded or has no OpenMP."""
    extension = getattr(sys.modules.get("torch._C"), "__file__", None)
    if extension is None:
        return None
    # A preloaded runtime wins over the one that torch links, as it does for torch.
    return getattr(ctypes.CDLL(None), name, None) or getattr(ctypes.CDLL(extension), name, None)


def stop_threads() -> None:
    """Ends the calling thread's OpenMP workers. Its next parallel op starts new ones."""
    pause = find("omp_pause_resource_all")
    if pause is not None:
        pause(_PAUSE_SOFTLY)


@cache
def survive_fork() -> None:
    """Stops the OpenMP workers before each fork. In the child, GNU OpenMP would wait for them for ever."""
    os.register_at_fork(before=stop_threads)
