"""What engines, pytest and Ray load on their own. Nothing here imports dlpatch unless it was asked for.

PYTEST_DONT_REWRITE: an engine may import this package before pytest does, which would warn.
"""

from __future__ import annotations

import os
import sys

__all__ = ["catch_up", "join", "passive_import"]

_HERITAGE = "_DLPATCH_HERITAGE"
CALL_LOG_VARIABLE = "_DLPATCH_CALLS"

is_importing_passively = False


def passive_import() -> None:
    """Imports dlpatch for a tool that only reads it. No engine is patched, here or in a child, until `apply`.

    It does nothing if this process has imported dlpatch already.
    """
    global is_importing_passively
    is_importing_passively = True
    try:
        import dlpatch  # noqa: F401
    finally:
        is_importing_passively = False


def join() -> None:
    """Ray's set-up hook: gives a worker the patches that its environment describes."""
    if _HERITAGE in os.environ:
        import dlpatch  # noqa: F401


def catch_up(variables: dict[str, str]) -> None:
    """Gives a child of a fork server its parent's present patches, in place of the server's."""
    for name in [name for name in os.environ if "DLPATCH_" in name]:
        del os.environ[name]
    os.environ.update(variables)
    if "dlpatch" not in sys.modules:
        join()
        return
    from dlpatch.api import adopt

    adopt(variables.get(_HERITAGE))
