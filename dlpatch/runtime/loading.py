"""Imports the packs of adapters and vendors, and checks that the switches name packs that exist."""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING

from dlpatch import env
from dlpatch.base import plugins
from dlpatch.errors import ConfigurationError
from dlpatch.packs import registry, switches
from dlpatch.vendors import registry as vendors

if TYPE_CHECKING:
    from dlpatch.packs.pack import Pack
    from dlpatch.runtime.selection import Selection

__all__ = ["check_patterns", "load_all", "load_built_in_packs"]


def load_built_in_packs(selection: Selection) -> None:
    """Imports the engine's adapter, and the vendor's workarounds for the engine."""
    engine, vendor = selection.engine, selection.vendor
    if engine in plugins.adapters():
        plugins.load_module(plugins.adapters()[engine], "dlpatch")
    if vendor is not None and engine in vendor.workarounds:
        plugins.load_module(vendor.workarounds[engine], f"the vendor {vendor.name}")


def load_all() -> list[Pack]:
    """Imports and returns every pack, also the adapters and workarounds that this machine does not use."""
    modules = plugins.requested_modules()
    modules.update(dict.fromkeys(plugins.adapters().values(), "dlpatch"))
    for name in vendors.names():
        modules.update(dict.fromkeys(vendors.load(name).workarounds.values(), f"the vendor {name}"))
    for module, requested_by in modules.items():
        plugins.load_module(module, requested_by)
    return registry.packs()


def check_patterns(checked: Collection[str]) -> list[str]:
    """Returns every pattern. Raises `ConfigurationError` for one that matches no known pack or patch."""
    patterns = [(variable, item) for variable in (env.ENABLE, env.DISABLE) for item in variable.items()]
    for variable, pattern in patterns:
        if pattern in checked or switches.matches_anything(pattern):
            continue
        # It may be meant for another engine or vendor.
        load_all()
        if not switches.matches_anything(pattern):
            raise ConfigurationError(
                f"{variable.name} names {pattern!r}, which matches no known pack or patch"
                f"{switches.hint(pattern)}. `dlpatch status` lists the ids."
            )
    return [pattern for _, pattern in patterns]
