"""Looks up the packs that have been declared in this process."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, cast

from dlpatch.base import plugins
from dlpatch.base.modules import within
from dlpatch.packs.declarations import modules_of, packs_by_name

if TYPE_CHECKING:
    from dlpatch.packs.pack import Pack
    from dlpatch.packs.patch import Patch

__all__ = ["declaring_modules", "is_adapter", "is_built_in", "packs", "patches"]


def packs(engine: str | None = None) -> list[Pack]:
    """Returns the packs of one engine, or of all, sorted by name."""
    return [cast("Pack", pack) for _, pack in sorted(packs_by_name.items()) if engine in (None, pack.engine)]


def patches(engine: str) -> list[Patch]:
    """Returns every patch that is declared for the engine."""
    return [patch for pack in packs(engine) for patch in pack.patches]


def is_adapter(pack: Pack) -> bool:
    """Tells whether this is the pack that puts one of the built-in engines on a vendor's device."""
    return plugins.adapters().get(pack.engine) == pack.module


def is_built_in(module: str) -> bool:
    """Tells whether the module is part of dlpatch."""
    return within(module, "dlpatch")


def declaring_modules() -> Iterator[tuple[str, str]]:
    """Yields each module that declares a pack or a patch, with the engine that it is for."""
    for pack in packs():
        for module in modules_of(pack):
            yield module, pack.engine
