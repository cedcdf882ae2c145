"""Remembers errors, for `status` and so that an engine which swallows one meets it again."""

from __future__ import annotations

import sys
from collections.abc import Callable

from dlpatch.base.modules import within
from dlpatch.errors import DlpatchError, PatchError
from dlpatch.packs import registry

__all__ = ["Failures"]


class Failures:
    def __init__(self) -> None:
        self.by_engine: dict[str, list[DlpatchError]] = {}
        #: To be raised at the end of imports that were under way, by module.
        self.enclosing: dict[str, DlpatchError] = {}
        self._fatal: dict[str, DlpatchError] = {}

    def clear(self, engine: str) -> None:
        self.by_engine.pop(engine, None)
        self._fatal.pop(engine, None)
        self.enclosing = {name: error for name, error in self.enclosing.items() if not within(name, engine)}

    def record(self, engine: str, error: PatchError, is_ready: Callable[[str], bool]) -> None:
        """A patch failed at its module's import. An engine without all of its adapter must not start."""
        self.by_engine.setdefault(engine, []).append(error)
        built_in = (pack for pack in registry.packs(engine) if registry.is_built_in(pack.module))
        if any(patch.id in error.patch_ids for pack in built_in for patch in pack.patches):
            self._fatal[engine] = error
        for name in list(sys.modules):
            if within(name, engine) and not is_ready(name):
                self.enclosing[name] = error

    def forget_mended(self, engine: str, applied_ids: set[str]) -> None:
        if engine in self.by_engine:
            self.by_engine[engine] = [
                error
                for error in self.by_engine[engine]
                if not (isinstance(error, PatchError) and applied_ids.issuperset(error.patch_ids))
            ]

    def raise_if_fatal(self, engine: str) -> None:
        if engine in self._fatal:
            raise self._fatal[engine]
