"""Records which patches are called, for the pytest plugin. Unless it is switched on, it costs nothing.

Every process leaves the files ID.applied and ID.called in the folder that the plugin names.
"""

from __future__ import annotations

import functools
import os
import sys
from typing import Any

from _dlpatch_entry import CALL_LOG_VARIABLE
from dlpatch.packs.patch import Patch
from dlpatch.patching.closures import Function

__all__ = ["logged"]


def logged(patch: Patch, function: Function) -> Function:
    """Returns the patch's function, wrapped to record its first call if the call log is on."""
    folder = os.environ.get(CALL_LOG_VARIABLE)
    if not folder:
        return function
    _record(folder, patch, "applied")
    not_yet_called = [patch]

    @functools.wraps(function)
    def log_first_call(*args: Any, **kwargs: Any) -> Any:
        if not_yet_called and not _is_compiling():
            not_yet_called.clear()
            _record(folder, patch, "called")
        return function(*args, **kwargs)

    return log_first_call


def _record(folder: str, patch: Patch, event: str) -> None:
    # A child may outlive the test run and its folder.
    if os.path.isdir(folder):
        with open(os.path.join(folder, f"{patch.id}.{event}"), "w", encoding="utf-8") as file:
            file.write(str(patch.target))


def _is_compiling() -> bool:
    compiler = sys.modules.get("torch.compiler")
    return compiler is not None and bool(compiler.is_compiling())
