"""Holds what engines, pytest and Ray load on their own. Nothing here imports dlpatch unless it is asked to.

dlpatch imports this module, so this module reaches dlpatch only by name and through `adopt_state`.

PYTEST_DONT_REWRITE: an engine may import this package before pytest does, which would warn.
"""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Callable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

__all__ = [
    "CALL_LOG_VARIABLE",
    "CHILD_STATE_VARIABLE",
    "catch_up",
    "dlpatch_variables",
    "join",
    "join_after_site",
    "passive_import",
]

# The variables that dlpatch sets for itself. Those that users set are in `dlpatch.env`.
#: Holds the vendor, packs and armed engines of the parent process. `sitecustomize` repeats the name.
CHILD_STATE_VARIABLE = "_DLPATCH_CHILD_STATE"
#: Names the folder in which every process records the patches that it applied and called.
CALL_LOG_VARIABLE = "_DLPATCH_CALL_LOG"

is_importing_passively = False
#: Importing dlpatch sets this to the function that replaces this process's state with a parent's.
adopt_state: Callable[[str | None], None] | None = None


def passive_import() -> None:
    """Imports dlpatch for a tool that only reads it. No engine is patched, here or in a child, until `apply`.

    It does nothing if this process has imported dlpatch already.
    """
    global is_importing_passively
    is_importing_passively = True
    try:
        importlib.import_module("dlpatch")
    finally:
        is_importing_passively = False


def dlpatch_variables() -> dict[str, str]:
    """Returns the variables of this process that belong to dlpatch, whether users or dlpatch set them."""
    return {name: value for name, value in os.environ.items() if "DLPATCH_" in name}


def join() -> None:
    """Gives a worker the patches that its environment describes. It is Ray's set-up hook."""
    if CHILD_STATE_VARIABLE in os.environ:
        importlib.import_module("dlpatch")


def join_after_site() -> None:
    """Has a child run dlpatch's `sitecustomize` even if another tool's hides it. `dlpatch.pth` calls this."""
    site: Any = sys.modules["site"]
    original = site.execsitecustomize
    path = os.path.join(os.path.dirname(__file__), "site", "sitecustomize.py")

    def execsitecustomize() -> None:
        site.execsitecustomize = original
        original()
        has_tried = any(type(finder).__name__ == "_EngineImportBlocker" for finder in sys.meta_path)
        if not has_tried and "dlpatch" not in sys.modules:
            with open(path, "rb") as file:
                exec(compile(file.read(), path, "exec"), {"__name__": "_dlpatch_site", "__file__": path})

    site.execsitecustomize = execsitecustomize


def catch_up(variables: dict[str, str]) -> None:
    """Gives a child of a fork server its parent's present patches, in place of the server's."""
    for name in dlpatch_variables():
        del os.environ[name]
    os.environ.update(variables)
    if "dlpatch" in sys.modules and adopt_state is not None:
        adopt_state(variables.get(CHILD_STATE_VARIABLE))
    else:
        join()
