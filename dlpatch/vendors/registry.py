"""The vendors that are installed, and the choice among them. Nothing here imports torch."""

from __future__ import annotations

import importlib
from dataclasses import dataclass
from typing import TYPE_CHECKING

from dlpatch import env
from dlpatch.base import plugins
from dlpatch.base.modules import locate
from dlpatch.errors import VendorError, suggestion

if TYPE_CHECKING:
    from dlpatch.vendors.interface import Vendor

__all__ = ["BUILT_IN", "NONE", "Choice", "choose", "load", "loaded", "names"]

BUILT_IN = ("cpu", "ascend", "maca", "camb", "cuda")
#: Leaves the device to the engine.
NONE = "none"

_loaded: dict[str, Vendor] = {}


@dataclass(frozen=True)
class Choice:
    """The vendor that a process uses, and why."""

    name: str
    #: The user asked for it, so it is preferred even to a backend of the engine's own.
    named: bool
    why: str

    @property
    def vendor(self) -> Vendor | None:
        return None if self.name == NONE else load(self.name)

    def rival(self, engine: str) -> str | None:
        """Returns the other plugin, if one is installed, that drives this engine on this device."""
        rivals = self.vendor.rivals.get(engine, ()) if self.vendor else ()
        return next((rival for rival in rivals if locate(rival) is not None), None)


def names() -> list[str]:
    """Lists the built-in and the installed vendors."""
    return list(_sources())


def _sources() -> dict[str, str]:
    sources = {name: f"dlpatch.vendors.{name}:vendor" for name in BUILT_IN}
    for name, source in sorted(plugins.entry_points("dlpatch.vendors").items()):
        if name.lower() in (*sources, NONE) or " " in name:
            raise VendorError(
                f"{source} takes the vendor name {name.split()[0]}, which is in use. Uninstall its package."
            )
        sources[name.lower()] = source
    return sources


def load(name: str) -> Vendor:
    """Returns the vendor of that name, the same object each time. Raises `VendorError`."""
    name = name.strip().lower()
    if name in _loaded:
        return _loaded[name]
    from dlpatch.vendors.interface import Vendor

    sources = _sources()
    if name not in sources:
        choices = [*sources, NONE]
        raise VendorError(
            f"There is no vendor {name!r}{suggestion(name, choices)}. Choose from {', '.join(choices)}."
        )
    module, _, attribute = sources[name].partition(":")
    try:
        vendor = getattr(importlib.import_module(module), attribute or "vendor")
    except Exception as error:
        raise VendorError(
            f"Cannot load the vendor {name} from {sources[name]}: {error!r}. Reinstall its package."
        ) from error
    if not isinstance(vendor, Vendor) or getattr(vendor, "name", None) != name:
        raise VendorError(f"{sources[name]} is {vendor!r}. Make it an instance of Vendor named {name!r}.")
    return _loaded.setdefault(name, vendor)


def choose(name: str | None = None) -> Choice:
    """Chooses the vendor given, else DLPATCH_VENDOR, else the one detected. Raises `VendorError`."""
    given = (name or "").strip().lower()
    wanted = given or env.VENDOR.value()
    if wanted is None:
        return _detect()
    if wanted != NONE:
        load(wanted)
    return Choice(wanted, True, "named" if given else "named by DLPATCH_VENDOR")


def _detect() -> Choice:
    from dlpatch.vendors.foreign import native_accelerator

    found = [name for name in names() if name != "cpu" and load(name).detect()]
    native = native_accelerator()
    if len(found) + (native is not None) > 1:
        raise VendorError(
            f"This machine has several kinds of accelerator ({', '.join(filter(None, [*found, native]))}). "
            f"Set DLPATCH_VENDOR to one of {', '.join([*found, NONE])}."
        )
    if native is not None:
        return Choice(NONE, False, f"this machine has {native}, which the engine serves itself")
    if found:
        return Choice(found[0], False, "detected")
    return Choice("cpu", False, "no accelerator was detected")


def loaded() -> list[Vendor]:
    """Lists the vendors whose modules this process has imported."""
    return list(_loaded.values())
