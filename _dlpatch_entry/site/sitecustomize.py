"""Imports dlpatch in the children of a patched process, which puts this folder on their PYTHONPATH.

Any Python that the process starts runs this file, also an old one or one without dlpatch. It is silent
in those until an engine is imported, and it is written in syntax that all of them accept.
"""

import os
import sys

# The same name as in `_dlpatch_entry`, which this Python may be unable to import.
_CHILD_STATE_VARIABLE = "_DLPATCH_CHILD_STATE"


def _run_the_users_sitecustomize():  # type: () -> None
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    this = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if "sitecustomize" not in str(error):
            raise
    finally:
        sys.modules.setdefault("sitecustomize", this)


class _EngineImportBlocker(object):  # noqa: UP004
    """Fails an engine's import, since Python only prints an error that is raised here."""

    def __init__(self):  # type: () -> None
        import json

        try:
            self.engines = json.loads(os.environ[_CHILD_STATE_VARIABLE])["engines"]
        except (ValueError, KeyError, TypeError):
            self.engines = []
        self.busy = False

    def find_module(self, name, path=None):  # type: (str, object) -> None
        return None

    def find_spec(self, name, path=None, target=None):  # type: (str, object, object) -> Any
        if name not in self.engines or self.busy:
            return None
        import importlib.util

        self.busy = True
        try:
            # By now the script's folder is on sys.path, which may be all that was missing.
            self.error = _import_dlpatch()
            spec = importlib.util.find_spec(name)
        finally:
            self.busy = False
        if spec is not None and self.error is not None:
            spec.loader = self  # type: ignore[assignment]
        return spec

    def create_module(self, spec):  # type: (Any) -> None
        if type(self.error).__module__.startswith("dlpatch"):
            raise self.error  # type: ignore[misc]
        message = (
            "The parent process patches {0} with dlpatch, which {1} cannot import: {2!r}. "
            "Install dlpatch for that Python, or unset {3} to run it unpatched."
        )
        raise RuntimeError(message.format(spec.name, sys.executable, self.error, _CHILD_STATE_VARIABLE))

    def exec_module(self, module):  # type: (Any) -> None
        self.create_module(module.__spec__)


def _import_dlpatch():  # type: () -> Exception | None
    try:
        import dlpatch  # noqa: F401
    except Exception as error:
        return error
    return None


MYPY = False
if MYPY:
    from typing import Any  # noqa: F401

try:
    if __name__ == "sitecustomize":
        _run_the_users_sitecustomize()
finally:
    if os.environ.get(_CHILD_STATE_VARIABLE) and _import_dlpatch() is not None:
        sys.meta_path.insert(0, _EngineImportBlocker())
