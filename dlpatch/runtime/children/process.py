"""Keeps what this process shares with its parent and its children: the vendor and the pack modules."""

from __future__ import annotations

import os
import sys
from collections.abc import Collection
from typing import TYPE_CHECKING

from dlpatch import env
from dlpatch.base import plugins
from dlpatch.base.modules import is_importable_by_children, is_importing
from dlpatch.errors import VendorError
from dlpatch.packs import registry
from dlpatch.runtime.children.state import ChildState, export, unexport

if TYPE_CHECKING:
    from dlpatch.vendors.registry import Choice

__all__ = ["Process"]


class Process:
    """Takes over the parent's state, adds this process's own choices, and exports the result."""

    def __init__(self) -> None:
        #: Starts as the parent's state, if there is a parent.
        self.state = ChildState()
        #: The known engines whose import activates dlpatch, as of the last `publish`.
        self.armed_engines: list[str] = []
        # While patches depend on the vendor, a change of DLPATCH_VENDOR does not change it.
        self._vendor_is_fixed = False
        self._has_parent = False

    def inherit(self, state: ChildState) -> None:
        self.state = state
        self._has_parent = True

    def engines(self) -> list[str]:
        """Returns every engine for which a pack is known."""
        inherited = (engine for _, engines in self.state.modules.values() for engine in engines)
        return sorted({*plugins.adapters(), *(pack.engine for pack in registry.packs()), *inherited})

    def load_packs(self, engine: str | None) -> None:
        """Imports the requested packs, and those inherited for this engine. Raises `DlpatchError`."""
        for module, (file, engines) in self.state.modules.items():
            if engine in engines:
                plugins.load_module(module, "the parent process", file)
        inherited = {module.lower() for module in self.state.modules}
        for module, requested_by in plugins.requested_modules().items():
            if module.lower() not in inherited:
                plugins.load_module(module, requested_by)

    def check_patterns(self) -> None:
        """Raises `ConfigurationError` if DLPATCH_ENABLE or DLPATCH_DISABLE names nothing that is known."""
        from dlpatch.runtime import loading

        # A pack that imports its engine has not declared its patches yet.
        if not any(map(is_importing, [*env.PACKS.items(), *self.state.modules])):
            self.state.checked_patterns = loading.check_patterns(self.state.checked_patterns)

    def choice(self) -> Choice:
        """Returns the vendor of this process, which is chosen once. Raises `VendorError`."""
        from dlpatch.vendors import registry as vendors

        has_changed = env.VENDOR.value() != self.state.vendor_variable and not self._vendor_is_fixed
        if self.state.vendor is None or has_changed:
            self.set_choice(vendors.choose())
        assert self.state.vendor is not None
        return vendors.Choice(*self.state.vendor)

    def choice_for(self, engine: str) -> Choice:
        """Returns the vendor for one engine. Failed detection is no error if its patches suit any device."""
        from dlpatch.vendors import registry as vendors

        try:
            return self.choice()
        except VendorError as error:
            names_vendors = any(patch.condition.vendors for patch in registry.patches(engine))
            if engine in plugins.adapters() or names_vendors or env.VENDOR.value():
                raise
            return vendors.Choice(vendors.NONE, False, str(error))

    def set_choice(self, choice: Choice | None) -> None:
        self.state.vendor = None if choice is None else (choice.name, choice.named, choice.why)
        self.state.vendor_variable = env.VENDOR.value()

    def state_for_children(self, reverted: Collection[str] = ()) -> ChildState:
        """Returns the patch state that a new child process inherits."""
        state = self.state.copy()
        for module, engine in registry.declaring_modules():
            if is_importable_by_children(module) and not registry.is_built_in(module):
                file = os.path.abspath(str(sys.modules[module].__file__))
                _, engines = state.modules.setdefault(module, (file, []))
                if engine not in engines:
                    engines.append(engine)
        state.engines = [engine for engine in self.engines() if engine not in reverted]
        state.reverted = list(reverted)
        return state

    def publish(self, reverted: Collection[str], *, has_selection: bool, arms_new_engines: bool) -> bool:
        """Exports the state if a child could use it, and else leaves the environment clean.

        Returns whether this process has an engine to patch.
        """
        state = self.state_for_children(reverted)
        self.armed_engines = state.engines
        self._vendor_is_fixed = has_selection
        has_engine = has_selection or any(
            engine not in plugins.adapters() or plugins.is_installed(engine) for engine in self.armed_engines
        )
        # A launcher may stand between two processes that have the engine, and lack it itself.
        if has_engine or (self._has_parent and arms_new_engines):
            export(state)
        else:
            unexport()
        return has_engine
