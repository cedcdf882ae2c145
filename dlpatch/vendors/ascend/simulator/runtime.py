"""The Python side of the stand-in CANN: loading it, and answering the calls that it hands over."""

from __future__ import annotations

import atexit
import ctypes
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

from dlpatch.errors import SimulatorError
from dlpatch.vendors.ascend.simulator import build
from dlpatch.vendors.ascend.simulator.settings import SOC_NAMES, Settings

__all__ = ["Runtime"]

_Handler = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.POINTER(ctypes.c_ssize_t))


class Runtime:
    def __init__(self, folder: Path, settings: Settings) -> None:
        # The loader finds a library that is already loaded by its name, so no search path is needed.
        ctypes.CDLL(str(folder / build.RUNTIME), ctypes.RTLD_GLOBAL)
        for name in build.ALIASES:
            ctypes.CDLL(str(folder / name))
        # These calls are short and never block, so they keep the GIL.
        self._library = library = ctypes.PyDLL(str(folder / build.RUNTIME))
        library.sim_configure(
            SOC_NAMES[settings.chip].encode(),
            settings.cann.encode(),
            settings.devices,
            ctypes.c_size_t(int(settings.memory_gib * 2**30)),
        )
        #: Takes how many graphs the streams suffice for (-1: any number), and whether the driver is too old.
        self.limit_graphs: Callable[[int, bool], Any] = library.sim_limit_graphs
        self.limit_graphs(settings.graph_streams, settings.old_driver)
        library.sim_is_pinned.restype = ctypes.c_bool
        library.sim_is_pinned.argtypes = [ctypes.c_void_p]
        self.is_pinned: Callable[[int], bool] = library.sim_is_pinned
        #: While set, this thread's kernel launches succeed instead of being refused.
        self.model_follows: Callable[[bool], Any] = library.sim_model_follows
        self._handlers: dict[bytes, tuple[Callable[..., None], int]] = {}
        self._entry = _Handler(self._answer)

    def serve(self, handlers: dict[str, Callable[..., None]]) -> None:
        """Answers the runtime's calls of these names, whose arguments are all integers."""
        for name, handler in handlers.items():
            self._handlers[name.encode()] = handler, len(inspect.signature(handler).parameters)
        self._library.sim_set_handler(self._entry)
        atexit.register(self._library.sim_set_handler, None)

    def _answer(self, name: bytes, arguments: Any) -> int:
        try:
            handler, count = self._handlers[name]
            handler(*(arguments[index] for index in range(count)))
        except BaseException as error:  # It cannot cross C, so torch_npu raises it again from the message.
            text = error.what if isinstance(error, SimulatorError) else f"{name.decode()}: {error!r}"
            return int(self._library.sim_refuse(text.encode()))
        return 0
