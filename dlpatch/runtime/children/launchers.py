"""Reaches the children that do not inherit this process's present environment.

A fork server keeps the environment that it was started with, and Ray's workers that of their node.
"""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable
from typing import Any

from dlpatch.base.modules import is_importing
from dlpatch.runtime.children import state

__all__ = ["MODULES", "imported", "reach_children"]


class _Catchup:
    """Unpickled first in a child of `multiprocessing`, where it delivers the parent's present state."""

    def __reduce__(self) -> tuple[Any, ...]:
        from _dlpatch_entry import catch_up

        variables = {name: value for name, value in os.environ.items() if "DLPATCH_" in name}
        return catch_up, (variables,)


def _with_catchup(original: Callable[..., dict[str, Any]], /, *args: Any, **kwargs: Any) -> dict[str, Any]:
    data = original(*args, **kwargs)
    return {**data, "dlpatch": _Catchup()} if _is_fork_server_in_use() else data


def _is_fork_server_in_use() -> bool:
    return "multiprocessing.forkserver" in sys.modules


def _with_runtime_env(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    from dlpatch.runtime.children.ray import runtime_env

    if state.VARIABLE in os.environ:
        given = kwargs.get("runtime_env") or getattr(kwargs.get("job_config"), "runtime_env", None)
        kwargs["runtime_env"] = runtime_env(given)
    return original(*args, **kwargs)


_WRAPPERS: dict[str, tuple[str, Callable[..., Any]]] = {
    "multiprocessing.spawn": ("get_preparation_data", _with_catchup),
    "ray": ("init", _with_runtime_env),
}
MODULES = frozenset(_WRAPPERS)

_installed: dict[str, Any] = {}
_is_on = False


def reach_children(is_on: bool) -> None:
    global _is_on
    _is_on = is_on
    for name, (attribute, _) in _WRAPPERS.items():
        if is_on and name in sys.modules and not is_importing(name):
            imported(name)
        elif not is_on and name in _installed and not (name != "ray" and _is_fork_server_in_use()):
            # A running fork server has the old state, so its children must still be told of a revert.
            wrapper: Any = _installed.pop(name)
            original = wrapper.__wrapped__
            if getattr(sys.modules.get(name), attribute, None) is wrapper:
                setattr(sys.modules[name], attribute, original)


def imported(name: str) -> None:
    attribute, wrapper = _WRAPPERS[name]
    original = getattr(sys.modules.get(name), attribute, None)
    if not _is_on or original is None or original is _installed.get(name):
        return

    @functools.wraps(original)
    def launcher(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    launcher.__module__ = name
    _installed[name] = launcher
    setattr(sys.modules[name], attribute, launcher)
