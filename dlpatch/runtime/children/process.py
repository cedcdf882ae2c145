"""What this process shares with its parent and its children: the vendor, the packs and the armed engines."""

from __future__ import annotations

import dataclasses
import os
import sys
from typing import TYPE_CHECKING

from dlpatch import env
from dlpatch.base import plugins
from dlpatch.base.modules import is_importable_by_children, is_importing, locate
from dlpatch.errors import VendorError
from dlpatch.packs import registry
from dlpatch.runtime.children import state
from dlpatch.runtime.children.state import Heritage

if TYPE_CHECKING:
    from dlpatch.vendors.registry import Choice

__all__ = ["Family"]


class Family:
    def __init__(self) -> None:
        self.heritage = Heritage()
        #: The engines whose import activates dlpatch.
        self.armed_engines: list[str] = []
        #: Set while patches depend on the vendor, which a change of DLPATCH_VENDOR then no longer moves.
        self.vendor_is_fixed = False
        self.is_relaying = False
        self._inherited_modules: dict[str, tuple[str, list[str]]] = {}

    def inherit(self, inherited: Heritage) -> None:
        self.heritage = inherited
        self.is_relaying = True
        self._inherited_modules = dict(inherited.modules)

    def engines(self) -> list[str]:
        """Every engine for which a pack is known."""
        inherited = (engine for _, engines in self._inherited_modules.values() for engine in engines)
        return sorted({*plugins.adapters(), *(pack.engine for pack in registry.packs()), *inherited})

    def load_packs(self, engine: str | None) -> None:
        """Imports the requested packs, and those inherited for this engine. Raises `DlpatchError`."""
        for module, (file, engines) in self._inherited_modules.items():
            if engine in engines:
                plugins.load_module(module, "the parent process", file)
        inherited = {module.lower() for module in self._inherited_modules}
        for module, asker in plugins.requested_modules().items():
            if module.lower() not in inherited:
                plugins.load_module(module, asker)

    def check_patterns(self) -> None:
        from dlpatch.runtime import loading

        # A pack that imports its engine has not declared its patches yet.
        if not any(map(is_importing, [*env.PACKS.items(), *self._inherited_modules])):
            self.heritage.patterns = loading.check_patterns(self.heritage.patterns)

    def choice(self) -> Choice:
        """The vendor of this process, chosen once. Raises `VendorError`."""
        from dlpatch.vendors import registry as vendors

        variable = env.VENDOR.value()
        has_changed = variable != self.heritage.vendor_variable and not self.vendor_is_fixed
        if self.heritage.vendor is None or has_changed:
            self.set_choice(vendors.choose())
        assert self.heritage.vendor is not None
        return vendors.Choice(*self.heritage.vendor)

    def choice_for(self, engine: str) -> Choice:
        """Like `choice`, but a device that cannot be told does not stop patches that are for any device."""
        from dlpatch.vendors import registry as vendors

        try:
            return self.choice()
        except VendorError as error:
            patches = [patch for pack in registry.packs(engine) for patch in pack.patches]
            matters = engine in plugins.adapters() or any(patch.condition.vendors for patch in patches)
            if matters or env.VENDOR.value():
                raise
            return vendors.Choice(vendors.NONE, False, str(error))

    def set_choice(self, choice: Choice | None) -> None:
        self.heritage.vendor = None if choice is None else (choice.name, choice.named, choice.why)
        self.heritage.vendor_variable = env.VENDOR.value()

    def bequest(self) -> Heritage:
        """The heritage of a child that is started now."""
        modules = {name: (file, list(engines)) for name, (file, engines) in self._inherited_modules.items()}
        for module, engine in registry.declaring_modules():
            if is_importable_by_children(module) and not registry.is_built_in(module):
                file = os.path.abspath(str(sys.modules[module].__file__))
                engines = modules.setdefault(module, (file, []))[1]
                engines.extend({engine} - set(engines))
        engines = self.engines()
        armed = [engine for engine in engines if self.heritage.is_armed(engine)]
        # What was reverted here stays off in a child, but a pack of the child's own is not held back.
        reverted = [engine for engine in engines if engine not in armed]
        return dataclasses.replace(
            self.heritage, armed=True, exceptions=reverted, engines=armed, modules=modules
        )

    def publish(self, *, has_active_engine: bool) -> bool:
        """Exports the heritage if a child could have use for it, and else leaves the environment clean."""
        bequest = self.bequest()
        self.armed_engines = bequest.engines
        self.vendor_is_fixed = has_active_engine
        is_needed = has_active_engine or any(
            engine not in plugins.adapters() or locate(engine) is not None for engine in self.armed_engines
        )
        # A launcher may stand between two processes that have the engine, and lack it itself.
        if is_needed or (self.is_relaying and self.heritage.armed):
            state.export(bequest)
        else:
            state.unexport()
        return is_needed
