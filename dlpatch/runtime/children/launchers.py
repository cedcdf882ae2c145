"""Reaches the children that do not inherit this process's present environment.

A fork server keeps the environment that it was started with, and Ray's workers that of their node.
"""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable
from typing import Any, ClassVar

from _dlpatch_entry import CHILD_STATE_VARIABLE, catch_up, dlpatch_variables
from dlpatch.base.modules import is_importing

__all__ = ["Launchers"]

_SPAWN = "multiprocessing.spawn"


class Launchers:
    """Wraps the function with which `multiprocessing` prepares a child, and `ray.init`."""

    #: The name of the wrapped function in each module.
    MODULES: ClassVar[dict[str, str]] = {_SPAWN: "get_preparation_data", "ray": "init"}

    def __init__(self, worker_variables: Callable[[], dict[str, str]]) -> None:
        self._worker_variables = worker_variables
        self._wrappers: dict[str, Any] = {}
        self._is_on = False

    def switch(self, is_on: bool) -> None:
        """Wraps the functions of the modules that are imported, or restores them."""
        self._is_on = is_on
        for module, name in self.MODULES.items():
            # A running fork server has the old state, so its children must still be told of a revert.
            must_stay = module == _SPAWN and _is_fork_server_in_use()
            if is_on and module in sys.modules and not is_importing(module):
                self.wrap(module)
            elif not is_on and module in self._wrappers and not must_stay:
                wrapper = self._wrappers.pop(module)
                original = wrapper.__wrapped__
                if getattr(sys.modules.get(module), name, None) is wrapper:
                    setattr(sys.modules[module], name, original)

    def wrap(self, module: str) -> None:
        """Wraps the function of one of `MODULES`, which has been imported."""
        original = getattr(sys.modules.get(module), self.MODULES[module], None)
        if not self._is_on or original is None or original is self._wrappers.get(module):
            return
        call: Callable[..., Any] = _prepare_child if module == _SPAWN else self._init_ray

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return call(original, *args, **kwargs)

        wrapper.__module__ = module
        self._wrappers[module] = wrapper
        setattr(sys.modules[module], self.MODULES[module], wrapper)

    def _init_ray(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        from dlpatch.runtime.children.ray import runtime_env

        if CHILD_STATE_VARIABLE in os.environ:
            given = kwargs.get("runtime_env") or getattr(kwargs.get("job_config"), "runtime_env", None)
            kwargs["runtime_env"] = runtime_env(given, self._worker_variables())
        return original(*args, **kwargs)


class _CatchUp:
    """Unpickling this gives a child the present state of its parent. It is unpickled before the work."""

    def __reduce__(self) -> tuple[Any, ...]:
        return catch_up, (dlpatch_variables(),)


def _prepare_child(original: Callable[..., dict[str, Any]], /, *args: Any, **kwargs: Any) -> dict[str, Any]:
    data = original(*args, **kwargs)
    return {**data, "dlpatch": _CatchUp()} if _is_fork_server_in_use() else data


def _is_fork_server_in_use() -> bool:
    return "multiprocessing.forkserver" in sys.modules
