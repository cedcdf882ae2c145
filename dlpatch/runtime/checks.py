"""Finds what is wrong with a selection without importing the engine."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from dlpatch import env
from dlpatch.base.modules import locate
from dlpatch.base.versions import release
from dlpatch.errors import DriftError, VersionError, patch_error
from dlpatch.packs import registry
from dlpatch.patching.failures import conflict

if TYPE_CHECKING:
    from dlpatch.packs.pack import Pack
    from dlpatch.packs.patch import Patch
    from dlpatch.runtime.children.state import ChildState
    from dlpatch.runtime.selection import Selection

__all__ = ["check"]


def check(selection: Selection, inherited: ChildState) -> None:
    """Checks the Ray driver, the vendor, the locks, conflicts and target modules. Raises `DlpatchError`."""
    force = env.force()
    if selection.engine in inherited.driver:
        from dlpatch.runtime.children.ray import check_against_driver

        check_against_driver(selection, inherited)
    if selection.uses_adapter and selection.choice.vendor is not None:
        selection.choice.vendor.check()
    for pack in registry.packs(selection.engine):
        _check_lock(selection, pack, force)
    replacements: dict[tuple[bool, str], Patch] = {}
    for patch in sorted(selection.patches, key=lambda patch: patch.id):
        if patch.kind not in ("wrap", "setup"):
            other = replacements.setdefault((patch.kind == "model", str(patch.target)), patch)
            if other is not patch:
                raise conflict([other, patch])
        _check_modules_exist(selection, patch)


def _check_modules_exist(selection: Selection, patch: Patch) -> None:
    modules = [selection.waits_for(patch)]
    if patch.kind == "model":
        modules.append(patch.function.partition(":")[0])
    for module in filter(None, modules):
        if locate(module) is None:
            installed = f"{selection.engine} {selection.version or ''}".rstrip()
            raise patch_error(
                [patch.id],
                patch.target,
                f"This environment has {installed}, but no module {module}.",
                "Correct the name, or limit the patch with versions= or requires=.",
            )


def _check_lock(selection: Selection, pack: Pack, force: bool) -> None:
    """Compares the installed engine with the pack's lock, if it has one."""
    patches = [patch for patch in selection.patches if patch in pack.patches]
    if pack.file is None or (pack.patches and not patches):
        return
    if not os.path.isfile(os.path.join(os.path.dirname(pack.file), f"{pack.name}.lock")):
        return
    try:
        _compare_with_lock(selection, pack, patches)
    except (DriftError, VersionError) as error:
        if not force:
            raise
        selection.warnings.append(f"DLPATCH_FORCE is set, so dlpatch goes on despite this: {error}")


def _compare_with_lock(selection: Selection, pack: Pack, patches: list[Patch]) -> None:
    from dlpatch.drift.verdict_cache import judge

    try:
        version = str(release(selection.version or ""))
    except VersionError:
        raise VersionError(
            f"Cannot compare {selection.engine} with {pack.name}.lock, because its version is unknown. "
            f"Set DLPATCH_VERSIONS={selection.engine}=VERSION."
        ) from None
    judgement = judge(pack, patches, version)
    if judgement.refusal:
        raise DriftError(judgement.refusal)
    if judgement.warning:
        selection.warnings.append(judgement.warning)
