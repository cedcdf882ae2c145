"""Importing dlpatch patches the engines that it knows, for the detected vendor.

Every error class is in `dlpatch.errors`.

PYTEST_DONT_REWRITE: under `dlpatch run` this package is imported before pytest, which would warn.
"""

import typing as _typing

from dlpatch import errors as errors
from dlpatch.api import apply, revert, status
from dlpatch.api import start as _start
from dlpatch.errors import DlpatchError

__all__ = ["DlpatchError", "Pack", "Report", "apply", "revert", "status"]

if _typing.TYPE_CHECKING:
    from dlpatch.packs.pack import Pack
    from dlpatch.runtime.report import Report
else:
    # These need `dataclasses`, which is slow to import. Most child processes never use them.
    _LAZY = {"Pack": "dlpatch.packs.pack", "Report": "dlpatch.runtime.report"}

    def __getattr__(name: str) -> object:
        import importlib

        if name not in _LAZY:
            raise AttributeError(f"module 'dlpatch' has no attribute {name!r}")
        return getattr(importlib.import_module(_LAZY[name]), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *_LAZY})


_start()
