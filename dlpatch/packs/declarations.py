"""Records packs and patches as they are declared. `registry` reads the record."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

from dlpatch.base import plugins
from dlpatch.base.import_end import when_imported
from dlpatch.base.modules import MAIN_MODULES, is_importable_by_children, loaded_spec
from dlpatch.env import logger
from dlpatch.errors import DeclarationError

if TYPE_CHECKING:
    from dlpatch.packs.patch import Patch

__all__ = ["DeclaredPack", "add_pack", "add_patch", "listeners", "packs_by_name"]


class DeclaredPack(Protocol):
    """The attributes of a `Pack` that this module needs."""

    name: str
    engine: str
    module: str
    patches: list[Patch]


#: The keys are in lower case.
packs_by_name: dict[str, DeclaredPack] = {}
#: Each is called with the pack and the declaring module after every declaration.
listeners: list[Callable[[DeclaredPack, str], None]] = []

# The spec that a patch's module had when it declared the patch. A reload makes a new spec.
_specs: dict[Patch, object] = {}


def add_pack(pack: DeclaredPack) -> None:
    """Records a pack. It replaces an earlier pack of that name from the same module."""
    known = packs_by_name.get(pack.name.lower())
    owner = known.module if known else plugins.adapters().get(pack.name.lower(), pack.module)
    if owner != pack.module and not (owner in MAIN_MODULES and pack.module in MAIN_MODULES):
        raise DeclarationError(
            f"{pack.module} declares the pack {pack.name}, which {owner} has declared already. "
            "Give it another name, or import that pack and add to it."
        )
    if known is None and pack.module != "__mp_main__" and not is_importable_by_children(pack.module):
        logger.warning(
            "The pack %s is declared in %s, so it will not reach every child process. "
            "Move it to a module of its own.",
            pack.name,
            pack.module,
        )
    packs_by_name[pack.name.lower()] = pack
    _notify(pack, pack.module)


def add_patch(pack: DeclaredPack, patch: Patch) -> None:
    """Adds a patch to its pack. One function may patch several targets, but two may not share an id."""
    spec = _specs[patch] = loaded_spec(patch.module)
    pack.patches[:] = [old for old in pack.patches if old.module != patch.module or _specs[old] is spec]
    for old in pack.patches:
        if old.id.lower() == patch.id.lower() and old.function is not patch.function:
            raise DeclarationError(
                f"That id is taken by the patch of {old.target}. Rename the function, or pass name=."
            )
    pack.patches.append(patch)
    _notify(pack, patch.module)


def _notify(pack: DeclaredPack, module: str) -> None:
    when_imported(module, _forget, fails=True)
    for listener in listeners:
        listener(pack, module)


def _forget(module: str) -> None:
    """Drops the declarations of a module whose import failed, so that half a pack is never applied."""
    for name, pack in list(packs_by_name.items()):
        if pack.module == module:
            del packs_by_name[name]
        pack.patches[:] = [patch for patch in pack.patches if patch.module != module]
