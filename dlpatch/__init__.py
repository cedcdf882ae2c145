"""Importing dlpatch patches the engines that it knows, for the detected vendor.

PYTEST_DONT_REWRITE: under `dlpatch run` this package is imported before pytest, which would warn.
"""

from dlpatch.api import apply, revert, status
from dlpatch.api import start as _start
from dlpatch.errors import DlpatchError
from dlpatch.packs.pack import Pack
from dlpatch.runtime.report import Report

__all__ = ["DlpatchError", "Pack", "Report", "apply", "revert", "status"]

_start()
