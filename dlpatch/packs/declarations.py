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

__all__ = ["DeclaredPack", "add_pack", "add_patch", "listeners", "modules_of", "packs_by_name"]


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

# For each pack, the spec that each module had when it declared patches. A reload makes a new spec.
_specs: dict[DeclaredPack, dict[str, object]] = {}
# For each pack, a patch of each id in lower case.
_by_id: dict[DeclaredPack, dict[str, Patch]] = {}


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
    spec, specs = loaded_spec(patch.module), _specs.setdefault(pack, {})
    if specs.get(patch.module, spec) is not spec:
        _drop_patches(pack, patch.module)
    specs[patch.module] = spec
    old = _by_id.setdefault(pack, {}).setdefault(patch.id.lower(), patch)
    if old.function is not patch.function:
        raise DeclarationError(
            f"That id is taken by the patch of {old.target}. Rename the function, or pass name=."
        )
    pack.patches.append(patch)
    _notify(pack, patch.module)


def modules_of(pack: DeclaredPack) -> list[str]:
    """Returns the module that makes the pack, and those that declare its patches."""
    return list(dict.fromkeys([pack.module, *_specs.get(pack, ())]))


def _drop_patches(pack: DeclaredPack, module: str) -> None:
    pack.patches[:] = [patch for patch in pack.patches if patch.module != module]
    _by_id[pack] = {patch.id.lower(): patch for patch in pack.patches}
    _specs.get(pack, {}).pop(module, None)


def _notify(pack: DeclaredPack, module: str) -> None:
    when_imported(module, _forget, fails=True)
    for listener in listeners:
        listener(pack, module)


def _forget(module: str) -> None:
    """Drops the declarations of a module whose import failed, so that half a pack is never applied."""
    for name, pack in list(packs_by_name.items()):
        if pack.module == module:
            del packs_by_name[name]
        _drop_patches(pack, module)
