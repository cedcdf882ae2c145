"""Calls a function at the end of an import that has already begun."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from dlpatch.base.modules import is_importing, loaded_spec

__all__ = ["when_imported"]


def when_imported(name: str, callback: Callable[[str], None], *, fails: bool = False) -> bool:
    """Calls `callback(name)` when the module's import succeeds or, with `fails`, when it fails.

    Returns False if the module is not being imported. An error in the callback fails the import.
    """
    spec = loaded_spec(name)
    if spec is None or not is_importing(name):
        return False
    if "_dlpatch_callbacks" not in vars(spec):
        # The loader is running already, so the only event left is that importlib clears `_initializing`.
        vars(spec)["_dlpatch_callbacks"] = []
        spec.__class__ = type(
            type(spec).__name__, (type(spec),), {"__setattr__": _set_attribute_and_call_back}
        )
    callbacks = vars(spec).get("_dlpatch_callbacks", [])
    if (callback, fails) not in callbacks:
        callbacks.append((callback, fails))
    return True


def _set_attribute_and_call_back(spec: Any, attribute: str, value: object) -> None:
    object.__setattr__(spec, attribute, value)
    if attribute != "_initializing" or value:
        return
    object.__setattr__(spec, "__class__", type(spec).__base__)
    callbacks = vars(spec).pop("_dlpatch_callbacks")
    has_failed = spec.name not in sys.modules
    try:
        for callback, fails in callbacks:
            if fails == has_failed:
                callback(spec.name)
    except BaseException:
        sys.modules.pop(spec.name, None)
        raise
