"""Keeps what is patched in line with the selections of the engines whose import has begun."""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection

from dlpatch.packs import registry
from dlpatch.packs.patch import Patch
from dlpatch.patching.actions import Actions
from dlpatch.patching.patched_attributes import Sites
from dlpatch.runtime.selection import Selection

__all__ = ["Patcher"]


class Patcher:
    def __init__(self, is_ready: Callable[[str], bool]) -> None:
        self._is_ready = is_ready
        self._pack_modules: set[str] = set()
        self._actions = Actions()
        self.sites = Sites(self._pack_modules.__contains__)

    def holds(self, patch: Patch) -> bool:
        return self.sites.holds(patch) or self._actions.holds(patch)

    def reconcile(self, selections: Collection[Selection]) -> None:
        """Applies what can be applied now and removes all else. Raises `PatchError` part of the way."""
        wanted = [patch for selection in selections for patch in selection.patches]
        self._pack_modules.update(
            module for module, _ in registry.declaring_modules() if module in sys.modules
        )
        self._actions.undo_all_but(wanted)
        self._actions.set_up(wanted)
        self.sites.reconcile([patch for patch in wanted if not patch.is_action], self._is_ready)
        for selection in selections:
            if selection.models is not None and self._is_ready(selection.models.target.module):
                self._actions.register_models(selection.models, selection.patches)

    def withdraw(self, selections: Collection[Selection], without: Collection[Patch] = ()) -> None:
        """Like `reconcile`, but it only removes, so it cannot fail on a patch."""
        kept = {patch for selection in selections for patch in selection.patches} - set(without)
        self._actions.undo_all_but(kept)
        self.sites.withdraw(kept)
