"""Every pack that has been declared in this process."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from dlpatch.base import plugins
from dlpatch.base.modules import loaded_spec, within
from dlpatch.env import logger
from dlpatch.errors import DeclarationError
from dlpatch.packs.patch import Patch
from dlpatch.patching.import_hook import when_imported

if TYPE_CHECKING:
    from dlpatch.packs.pack import Pack

__all__ = ["add_patch", "is_adapter", "listeners", "load_all", "packs", "register"]

_MAIN = ("__main__", "__mp_main__")

_packs: dict[str, Pack] = {}
# The run of its module in which each patch was declared; a reload is another.
_runs: dict[Patch, object] = {}
#: Called with the pack and the declaring module after each declaration.
listeners: list[Callable[[Pack, str], None]] = []


def packs(engine: str | None = None) -> list[Pack]:
    return [pack for _, pack in sorted(_packs.items()) if engine in (None, pack.engine)]


def register(pack: Pack) -> None:
    known = _packs.get(pack.name.lower())
    holder = known.module if known else plugins.adapters().get(pack.name.lower(), pack.module)
    if holder != pack.module and not (holder in _MAIN and pack.module in _MAIN):
        raise DeclarationError(
            f"{pack.module} declares the pack {pack.name}, which {holder} has declared already. "
            "Give it another name, or import that pack and add to it."
        )
    if known is None and pack.module != "__mp_main__" and not can_travel(pack.module):
        logger.warning(
            "the pack %s is declared in %s, so it will not reach every child process. "
            "Move it to a module of its own.",
            pack.name,
            pack.module,
        )
    _packs[pack.name.lower()] = pack
    _announce(pack, pack.module)


def add_patch(pack: Pack, patch: Patch) -> None:
    """One function may patch several targets under one id. Two functions may not share an id."""
    run = _runs[patch] = loaded_spec(patch.module)
    pack.patches[:] = [old for old in pack.patches if old.module != patch.module or _runs[old] is run]
    for old in pack.patches:
        if old.id.lower() == patch.id.lower() and old.function is not patch.function:
            raise DeclarationError(
                f"that id is taken by the patch of {old.target}. Rename the function, or pass name="
            )
    pack.patches.append(patch)
    _announce(pack, patch.module)


def _announce(pack: Pack, module: str) -> None:
    when_imported(module, _forget, fails=True)
    for listener in listeners:
        listener(pack, module)


def _forget(module: str) -> None:
    """The module's import failed part of the way, and half a pack must not be applied."""
    for name, pack in list(_packs.items()):
        if pack.module == module:
            del _packs[name]
        pack.patches[:] = [patch for patch in pack.patches if patch.module != module]


def can_travel(module: str) -> bool:
    """Whether another process could import the module."""
    return module not in _MAIN and getattr(sys.modules.get(module), "__file__", None) is not None


def is_adapter(pack: Pack) -> bool:
    return plugins.adapters().get(pack.engine) == pack.module


def is_built_in(module: str) -> bool:
    return within(module, "dlpatch")


def declaring_modules() -> Iterator[tuple[str, str]]:
    """Each module that declares a pack or a patch, with the engine that it is for."""
    for pack in packs():
        for module in dict.fromkeys([pack.module, *(patch.module for patch in pack.patches)]):
            yield module, pack.engine


def load_all() -> list[Pack]:
    """Every pack that can be found, also the adapters and workarounds that this machine does not use."""
    from dlpatch.vendors import registry as vendors

    modules = plugins.requested_modules()
    modules.update(dict.fromkeys(plugins.adapters().values(), "dlpatch"))
    for name in vendors.names():
        modules.update(dict.fromkeys(vendors.load(name).workarounds.values(), f"the vendor {name}"))
    for module, asker in modules.items():
        plugins.load_module(module, asker)
    return packs()
