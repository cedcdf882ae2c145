"""Finds what is wrong with a selection without importing the engine."""

from __future__ import annotations

from typing import TYPE_CHECKING

from dlpatch import env
from dlpatch.base.modules import locate
from dlpatch.errors import patch_error, suggestion
from dlpatch.packs import registry
from dlpatch.patching.failures import conflict
from dlpatch.runtime.locks import check_lock

if TYPE_CHECKING:
    from dlpatch.packs.patch import Patch
    from dlpatch.runtime.children.state import ChildState
    from dlpatch.runtime.selection import Selection

__all__ = ["check"]


def check(selection: Selection, inherited: ChildState) -> None:
    """Checks the Ray driver, the vendor, the locks, conflicts and target modules. Raises `DlpatchError`."""
    env.force()  # A bad value is an error even where nothing is refused.
    if selection.engine in inherited.driver:
        from dlpatch.runtime.children.ray import check_against_driver

        check_against_driver(selection, inherited)
    if selection.uses_adapter and selection.choice.vendor is not None:
        selection.choice.vendor.check()
    for pack in registry.packs(selection.engine):
        check_lock(selection, pack)
    replacements: dict[tuple[bool, str], Patch] = {}
    located: set[str] = set()
    for patch in sorted(selection.patches, key=lambda patch: patch.id):
        if patch.kind not in ("wrap", "setup"):
            other = replacements.setdefault((patch.kind == "model", str(patch.target)), patch)
            if other is not patch:
                raise conflict([other, patch])
        _check_modules_exist(selection, patch, located)


def _check_modules_exist(selection: Selection, patch: Patch, located: set[str]) -> None:
    modules = [selection.waits_for(patch)]
    if patch.kind == "model":
        modules.append(patch.function.partition(":")[0])
    for module in filter(None, modules):
        if module not in located and locate(module) is None:
            installed = f"{selection.engine} {selection.version or ''}".rstrip()
            raise patch_error(
                [patch.id],
                patch.target,
                f"This environment has {installed}, but no module {module}{_nearest_module(module)}.",
                "Correct the name, or limit the patch with versions= or requires=.",
            )
        located.add(module)


def _nearest_module(module: str) -> str:
    """Returns a remark that names the module which may have been meant."""
    import pkgutil

    parent = module.rpartition(".")[0]
    while parent and locate(parent) is None:
        module, parent = parent, parent.rpartition(".")[0]
    path = (getattr(locate(parent), "submodule_search_locations", None) or []) if parent else None
    names = [found.name for found in pkgutil.iter_modules(path)]
    return suggestion(module.rpartition(".")[2], names).replace(
        "mean ", f"mean {parent}." if parent else "mean "
    )
