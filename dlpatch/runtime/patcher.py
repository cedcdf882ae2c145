"""Keeps what is patched in line with the selections of the engines whose import has begun."""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection
from typing import Any

from dlpatch.packs import registry
from dlpatch.packs.patch import Patch
from dlpatch.patching.actions import Actions
from dlpatch.patching.patched_attributes import PatchedAttributes
from dlpatch.runtime.selection import Selection

__all__ = ["Patcher"]


class Patcher:
    """Applies and removes both kinds of patch: those that set an attribute, and actions."""

    def __init__(self, is_ready: Callable[[str], bool]) -> None:
        self._is_ready = is_ready
        self._pack_modules: set[str] = set()
        self._actions = Actions()
        self._selections: Collection[Selection] = ()
        self.attributes = PatchedAttributes(self._pack_modules.__contains__, self._approve)

    def is_applied(self, patch: Patch) -> bool:
        return self.attributes.is_applied(patch) or self._actions.is_applied(patch)

    def reconcile(self, selections: Collection[Selection]) -> None:
        """Applies what can be applied now and removes all else. It may raise `PatchError` halfway."""
        self._selections = selections
        wanted = [patch for selection in selections for patch in selection.patches]
        self._pack_modules.update(
            module for module, _ in registry.declaring_modules() if module in sys.modules
        )
        self._actions.undo_all_but(wanted)
        self._actions.run_setups(wanted)
        self.attributes.reconcile([patch for patch in wanted if not patch.is_action], self._is_ready)
        for selection in selections:
            if selection.models is not None and self._is_ready(selection.models.target.module):
                self._actions.register_models(selection.models, selection.patches)

    def patch_module(self, module: str, selections: Collection[Selection]) -> None:
        """Applies the patches that waited for a module which has just run.

        It may raise `PatchError` halfway.
        """
        patches = [patch for selection in selections for patch in selection.by_module.get(module, ())]
        attributes = [patch for patch in patches if not patch.is_action]
        self._selections = selections
        self.attributes.forget(attributes)
        self.attributes.apply(attributes)
        if len(attributes) < len(patches) or self.attributes.replaces_class(attributes):
            self.reconcile(selections)

    def _approve(self, patch: Patch, original: Any, replacement: Any) -> None:
        for selection in self._selections:
            if compare := selection.comparisons.get(patch):
                compare(original, replacement)

    def withdraw(self, selections: Collection[Selection], without: Collection[Patch] = ()) -> None:
        """Removes all other patches, and those in `without`. It applies nothing, so no patch can fail."""
        kept = {patch for selection in selections for patch in selection.patches} - set(without)
        self._actions.undo_all_but(kept)
        self.attributes.withdraw(kept)
