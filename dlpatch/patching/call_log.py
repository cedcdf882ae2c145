"""Notes which patches are called, for the pytest plugin. Unless it is switched on, it costs nothing."""

from __future__ import annotations

import functools
import os
import sys
from typing import Any

from dlpatch.packs.patch import Patch
from dlpatch.patching.closures import Function

__all__ = ["FOLDER_VARIABLE", "counted"]

#: Names a folder, in which every process leaves the files ID.applied and ID.called.
FOLDER_VARIABLE = "_DLPATCH_CALLS"


def counted(patch: Patch, function: Function) -> Function:
    """The patch's function, made to leave a mark on its first call if marks are asked for."""
    folder = os.environ.get(FOLDER_VARIABLE)
    if not folder:
        return function
    _mark(folder, patch, "applied")
    unseen = [patch]

    @functools.wraps(function)
    def counting(*args: Any, **kwargs: Any) -> Any:
        if unseen and not _is_compiling():
            unseen.clear()
            _mark(folder, patch, "called")
        return function(*args, **kwargs)

    return counting


def _mark(folder: str, patch: Patch, event: str) -> None:
    # A child may outlive the test run and its folder.
    if os.path.isdir(folder):
        with open(os.path.join(folder, f"{patch.id}.{event}"), "w", encoding="utf-8") as file:
            file.write(str(patch.target))


def _is_compiling() -> bool:
    compiler = sys.modules.get("torch.compiler")
    return compiler is not None and bool(compiler.is_compiling())
