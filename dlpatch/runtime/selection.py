"""Decides which patches of one engine apply. It changes nothing."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from dlpatch import env
from dlpatch.base import plugins
from dlpatch.base.modules import locate
from dlpatch.base.versions import VersionRange, installed_version, release
from dlpatch.errors import (
    ConflictError,
    DeclarationError,
    DlpatchError,
    DriftError,
    VersionError,
    patch_error,
)
from dlpatch.packs import registry, switches
from dlpatch.packs.patch import ModelRegistry, Patch
from dlpatch.vendors import registry as vendors

if TYPE_CHECKING:
    from dlpatch.packs.pack import Pack

__all__ = ["Selection", "check", "select"]


@dataclass
class Selection:
    engine: str
    version: str | None
    choice: vendors.Choice
    #: Why the device is left to the engine. None when the vendor is ours to drive.
    left_because: str | None
    patches: list[Patch] = field(default_factory=list)
    skipped: dict[Patch, str] = field(default_factory=dict)
    models: ModelRegistry | None = None
    warnings: list[str] = field(default_factory=list)

    @property
    def vendor(self) -> str:
        return vendors.NONE if self.left_because else self.choice.name

    @property
    def drives(self) -> bool:
        """Whether one of our adapters puts the engine on the vendor's device."""
        adapter = plugins.adapters().get(self.engine)
        ours = (patch for pack in registry.packs() if pack.module == adapter for patch in pack.patches)
        return not self.left_because and any(patch in self.patches for patch in ours)

    def waits_for(self, patch: Patch) -> str | None:
        """The module at whose import the patch is applied."""
        if patch.kind == "model":
            return self.models.target.module if self.models else None
        return None if patch.kind == "setup" else patch.target.module


def select(engine: str, choice: vendors.Choice) -> Selection:
    """Loads the adapter and the vendor's workarounds, and sorts the patches. Raises `DlpatchError`."""
    selection = Selection(engine, installed_version(engine), choice, _left_because(engine, choice))
    if engine in plugins.adapters():
        plugins.load_module(plugins.adapters()[engine], "dlpatch")
    vendor = None if selection.left_because else choice.vendor
    if vendor is not None and engine in vendor.workarounds:
        plugins.load_module(vendor.workarounds[engine], f"the vendor {vendor.name}")
    for pack in registry.packs(engine):
        for patch in pack.patches:
            reason = _why_not(selection, pack, patch)
            if reason is not None:
                selection.skipped[patch] = reason
            elif any((patch.id, patch.target) == (other.id, other.target) for other in selection.patches):
                selection.skipped[patch] = "another declaration of it applies"
            else:
                selection.patches.append(patch)
    if any(patch.kind == "model" for patch in selection.patches):
        selection.models = _model_registry(selection)
    return selection


def check(selection: Selection) -> None:
    """Raises what is known without an import: an unusable vendor, drift, conflicts, missing modules."""
    force = env.force()
    if selection.drives and selection.choice.vendor is not None:
        selection.choice.vendor.check()
    for pack in registry.packs(selection.engine):
        _judge(selection, pack, force)
    bases: dict[tuple[bool, str], Patch] = {}
    for patch in sorted(selection.patches, key=lambda patch: patch.id):
        if patch.kind not in ("wrap", "setup"):
            other = bases.setdefault((patch.kind == "model", str(patch.target)), patch)
            if other is not patch:
                raise patch_error(
                    [other.id, patch.id],
                    patch.target,
                    found="2 replacements, which conflict",
                    expected="at most one",
                    remedy="Give them ranges that do not overlap",
                    kind=ConflictError,
                )
        needed = [
            selection.waits_for(patch),
            patch.function.partition(":")[0] if patch.kind == "model" else None,
        ]
        for module in filter(None, needed):
            if locate(module) is None:
                raise patch_error(
                    [patch.id],
                    patch.target,
                    found=f"no module {module} beside {selection.engine} {selection.version or ''}".rstrip(),
                    expected="it to exist",
                    remedy="Correct the name, gate the patch with versions= or requires=",
                )


def _left_because(engine: str, choice: vendors.Choice) -> str | None:
    if choice.name == vendors.NONE:
        return f"the vendor is none ({choice.why})" if choice.named else choice.why
    rival = None if choice.named else choice.rival(engine)
    return rival and f"{rival} is installed and serves {choice.name} (DLPATCH_VENDOR={choice.name} overrides)"


def _why_not(selection: Selection, pack: Pack, patch: Patch) -> str | None:
    condition = patch.condition
    if switches.is_named_in(env.DISABLE, patch.id):
        return f"switched off by {env.DISABLE.name}"
    named = switches.is_named_in(env.ENABLE, patch.id)
    wanted_vendors = condition.vendors or _workaround_of(pack)
    is_optional_extra = named and patch.enabled is not True
    if selection.left_because and (wanted_vendors or (registry.is_adapter(pack) and not is_optional_extra)):
        return f"the device is left to the engine: {selection.left_because}"
    if wanted_vendors and selection.vendor not in wanted_vendors:
        return f"for the vendor {' or '.join(wanted_vendors)}, not {selection.vendor}"
    if not named and patch.enabled is False:
        return f"off until it is named in {env.ENABLE.name}"
    if condition.versions and not condition.admits(_known(selection.engine, selection.version, patch)):
        return f"for {selection.engine} {condition.versions}, not {selection.version}"
    vendor = None if selection.left_because else selection.choice.vendor
    for name, wanted in condition.requires.items():
        unmet = _unmet(name, wanted, vendor.facts() if vendor else {}, patch)
        if unmet is not None:
            return f"requires {name} {wanted}, but {unmet}"
    if not named and callable(patch.enabled) and not _ask(patch):
        return f"not needed here; naming it in {env.ENABLE.name} switches it on"
    return None


def _workaround_of(pack: Pack) -> tuple[str, ...]:
    """A vendor's workarounds name that vendor, whether or not each patch says so."""
    return tuple(vendor.name for vendor in vendors.loaded() if pack.module in vendor.workarounds.values())


def _ask(patch: Patch) -> bool:
    try:
        return bool(callable(patch.enabled) and patch.enabled())
    except DlpatchError:
        raise
    except Exception as error:
        found = f"that its enabled= callable raised {error!r}"
        raise patch_error(
            [patch.id], patch.target, found=found, expected="a bool", remedy="Mend it"
        ) from error


def _known(name: str, version: str | None, patch: Patch) -> str:
    try:
        return str(release(version or ""))
    except VersionError:
        found = f"the version {version!r}" if version else "no version"
        raise VersionError(
            f"cannot tell whether {patch.id} applies to {patch.target}: found {found} for {name}; expected a "
            f"release number. Say what to take it for with DLPATCH_VERSIONS={name}=VERSION."
        ) from None


def _unmet(name: str, wanted: str, facts: Mapping[str, str], patch: Patch) -> str | None:
    found = facts[name] if name in facts else installed_version(name)
    if not found and (name in facts or locate(name) is None):
        return "it is not known" if name in facts else "it is not installed"
    if wanted.strip() in ("", "*"):
        return None
    try:
        admitted = VersionRange(wanted)
    except DeclarationError:
        if name not in facts:
            raise DeclarationError(
                f"{patch.id} requires {name} {wanted!r}, which is not a version range"
            ) from None
        listed = wanted.lower().replace("!=", "").replace("==", "").replace(" ", "").split(",")
        met = (str(found).lower() in listed) != wanted.lstrip().startswith("!=")
    else:
        met = _known(name, found, patch) in admitted
    return None if met else f"it is {found}"


def _model_registry(selection: Selection) -> ModelRegistry:
    model = next(patch for patch in selection.patches if patch.kind == "model")
    for pack in registry.packs(selection.engine):
        for candidate in pack.registries:
            versions = candidate.condition.versions
            if versions is None or _known(selection.engine, selection.version, model) in versions:
                return candidate
    raise patch_error(
        [model.id],
        model.target,
        found=f"no model registry for {selection.engine} {selection.version}",
        expected="one declared with pack.model_registry",
        remedy="Declare one",
    )


def _judge(selection: Selection, pack: Pack, force: bool) -> None:
    """Holds the installed build against the pack's lock, if it has one."""
    patches = [patch for patch in selection.patches if patch in pack.patches]
    if pack.file is None or (pack.patches and not patches):
        return
    if not os.path.isfile(os.path.join(os.path.dirname(pack.file), f"{pack.name}.lock")):
        return
    from dlpatch.drift.verdict_cache import judge

    try:
        version = str(release(selection.version or ""))
    except VersionError:
        refusal = (
            f"cannot hold {selection.engine} against the lock of the pack {pack.name}: found no release "
            f"number. Say what to take it for with DLPATCH_VERSIONS={selection.engine}=VERSION."
        )
        if not force:
            raise VersionError(refusal) from None
        selection.warnings.append(f"going on because of DLPATCH_FORCE: {refusal}")
        return
    judgement = judge(pack, patches, version)
    if judgement.refusal and not force:
        raise DriftError(judgement.refusal)
    if judgement.refusal:
        selection.warnings.append(f"going on because of DLPATCH_FORCE: {judgement.refusal}")
    elif judgement.warning:
        selection.warnings.append(judgement.warning)
