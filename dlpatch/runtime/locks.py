"""Acts on the verdict of each pack's lock: it refuses the engine or a feature, or has a comparison run."""

from __future__ import annotations

import functools
import os
from typing import TYPE_CHECKING, Any

from dlpatch import env
from dlpatch.base.cache_dir import cache_folder, load_entry, save_entry
from dlpatch.base.versions import release
from dlpatch.errors import DriftError, PatchError, VersionError
from dlpatch.packs.patch import Patch, Target

if TYPE_CHECKING:
    from dlpatch.drift.start.judgement import RefusedFeature
    from dlpatch.packs.pack import Pack
    from dlpatch.runtime.selection import Selection

__all__ = ["check_lock", "has_lock"]


def has_lock(pack: Pack) -> bool:
    return pack.file is not None and os.path.lexists(
        os.path.join(os.path.dirname(pack.file), f"{pack.name}.lock")
    )


def check_lock(selection: Selection, pack: Pack) -> None:
    """Compares the installed engine with the pack's lock. Raises `DriftError` or `VersionError`."""
    own = set(pack.patches)
    patches = [patch for patch in selection.patches if patch in own]
    for feature in pack.features:
        feature.refusal = None
    if not has_lock(pack):
        selection.warnings += _warnings_without_lock(selection, pack, patches)
    elif patches or not pack.patches:
        try:
            _compare_with_lock(selection, pack, patches)
        except (DriftError, VersionError) as error:
            if not env.force():
                raise
            selection.warnings.append(_despite(error))


def _warnings_without_lock(selection: Selection, pack: Pack, patches: list[Patch]) -> list[str]:
    if pack.patches and all(patch in selection.out_of_range for patch in pack.patches):
        return [
            f"No patch of the pack {pack.name} is for {pack.engine} {selection.version}, so all are skipped."
        ]
    if pack.watches and (patches or not pack.patches):
        return [
            f"The pack {pack.name} has no lock beside {pack.file}, so nothing checks what it watches or "
            f"uses. Run `dlpatch lock`, and ship {pack.name}.lock with the pack."
        ]
    return []


def _despite(refusal: object) -> str:
    return f"DLPATCH_FORCE is set, so dlpatch goes on despite this: {refusal}"


def _compare_with_lock(selection: Selection, pack: Pack, patches: list[Patch]) -> None:
    from dlpatch.drift.start.verdict_cache import judge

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
    selection.warnings += filter(None, [judgement.warning])
    for refused in judgement.features:
        if env.force():
            selection.warnings.append(_despite(refused.refusal))
        else:
            _refuse_feature(selection, pack, refused)
    by_target = {(patch.id, str(patch.target)): patch for patch in patches}
    for patch_id, target, key in judgement.to_compare:
        selection.comparisons[by_target[patch_id, target]] = functools.partial(
            _compare, by_target[patch_id, target], key
        )


def _refuse_feature(selection: Selection, pack: Pack, refused: RefusedFeature) -> None:
    """Skips the feature's patches, and makes its entries raise the refusal."""

    def refuse(*_: Any, **__: Any) -> None:
        raise DriftError(refused.refusal)

    for feature in pack.features:
        if feature.name == refused.name:
            feature.refusal = refused.refusal
    skipped = {patch for patch in selection.patches if f"{patch.id} {patch.target}" in refused.patches}
    selection.skipped |= dict.fromkeys(skipped, refused.refusal)
    selection.patches[:] = [patch for patch in selection.patches if patch not in skipped]
    selection.patches += [
        Patch(
            f"{pack.name}.refuse({refused.name})",
            "wrap",
            Target.parse(entry),
            refuse,
            pack.engine,
            pack.module,
            refused.refusal,
            order=-(1 << 30),
        )
        for entry in refused.entries
    ]
    selection.warnings.append(refused.refusal)


def _compare(patch: Patch, key: str, original: Any, replacement: Any) -> None:
    """Runs a replacement's own comparison, unless it has passed with these files. Raises `DriftError`."""
    assert patch.compare
    path = cache_folder("comparisons", key)
    if load_entry(path) is True:
        return
    try:
        problem = "" if patch.compare(original, replacement) else "does not pass"
    except Exception as error:
        problem = f"raised {error!r}"
    if not problem:
        return save_entry(path, True)
    refusal = (
        f"{patch.id} replaces {patch.target}, whose code has changed, and its comparison with the new code "
        f"{problem}. Install a locked release, correct the patch, or set DLPATCH_FORCE=1 to run it anyway."
    )
    if not env.force():
        raise DriftedPatchError(refusal, patch.id)
    env.logger.warning(_despite(refusal))


class DriftedPatchError(DriftError, PatchError):
    """This is drift that shows only when a patch is applied, and so fails that patch."""

    def __init__(self, message: str, *patch_ids: str) -> None:
        super().__init__(message)
        self.patch_ids = patch_ids
