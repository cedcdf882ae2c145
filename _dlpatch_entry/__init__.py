"""What engines, pytest and Ray load on their own. Nothing here imports dlpatch unless it was asked for.

PYTEST_DONT_REWRITE: an engine may import this package before pytest does, which would warn.
"""

from __future__ import annotations

import os
import sys

__all__ = ["asked_for", "catch_up", "join"]

_HERITAGE = "_DLPATCH_HERITAGE"


def asked_for(engine: str) -> bool:
    """Whether dlpatch drives this engine here. Raises the error, if any, that keeps it from doing so."""
    if "dlpatch" not in sys.modules and _HERITAGE not in os.environ:
        return False
    from dlpatch.api import drives

    return drives(engine)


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
