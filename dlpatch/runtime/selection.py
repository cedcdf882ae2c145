"""Decides which of an engine's declared patches apply. It loads nothing and applies nothing."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

from dlpatch import env
from dlpatch.base.modules import locate
from dlpatch.base.versions import VersionRange, installed_version, release
from dlpatch.errors import DeclarationError, DlpatchError, VersionError, patch_error
from dlpatch.packs import registry, switches
from dlpatch.patching.failures import function_raised
from dlpatch.vendors import registry as vendors

if TYPE_CHECKING:
    from dlpatch.packs.pack import Pack
    from dlpatch.packs.patch import ModelRegistry, Patch
    from dlpatch.vendors.interface import Vendor

__all__ = ["Selection", "select_patches"]


class Selection:
    """A selection holds the patches that apply to the installed engine on one vendor, and those skipped."""

    def __init__(self, engine: str, choice: vendors.Choice) -> None:
        self.engine = engine
        self.version = installed_version(engine)
        self.choice = choice
        #: Why the device is left to the engine. None if dlpatch may drive it.
        self.left_because = _why_device_is_left(engine, choice)
        self.patches: list[Patch] = []
        #: The reason for each patch that does not apply.
        self.skipped: dict[Patch, str] = {}
        #: The skipped patches whose `versions=` leave this release out.
        self.out_of_range: set[Patch] = set()
        #: For each replacement whose original has drifted: what compares the two, and raises if they differ.
        self.comparisons: dict[Patch, Callable[[Any, Any], None]] = {}
        #: The registry for the selected models. None if there are none.
        self.models: ModelRegistry | None = None
        self.warnings: list[str] = []

    @property
    def vendor(self) -> Vendor | None:
        """Returns the vendor that the patches are for, or None if the device is left to the engine."""
        return None if self.left_because else self.choice.vendor

    @property
    def uses_adapter(self) -> bool:
        """Tells whether a built-in adapter puts the engine on the vendor's device."""
        adapters = filter(registry.is_adapter, registry.packs(self.engine))
        return not self.left_because and any(not set(a.patches).isdisjoint(self.patches) for a in adapters)

    @cached_property
    def by_module(self) -> dict[str | None, list[Patch]]:
        """Maps each module to the patches that wait for it. It is read only once the selection is final."""
        found: dict[str | None, list[Patch]] = {}
        for patch in self.patches:
            found.setdefault(self.waits_for(patch), []).append(patch)
        return found

    def waits_for(self, patch: Patch) -> str | None:
        """Returns the module at whose import the patch is applied. A setup waits for none."""
        if patch.kind == "model":
            return self.models.target.module if self.models else None
        return None if patch.kind == "setup" else patch.target.module


def select_patches(selection: Selection) -> None:
    """Puts each declared patch into the selection's `patches` or `skipped`. Raises `DlpatchError`."""
    chosen: dict[object, Patch] = {}
    for pack in registry.packs(selection.engine):
        for patch in pack.patches:
            reason = _why_skipped(selection, pack, patch)
            if reason is not None:
                selection.skipped[patch] = reason
            elif chosen.setdefault((patch.id, patch.target), patch) is not patch:
                selection.skipped[patch] = "another declaration of it applies"
            else:
                selection.patches.append(patch)
    if any(patch.kind == "model" for patch in selection.patches):
        selection.models = _model_registry(selection)


def _why_device_is_left(engine: str, choice: vendors.Choice) -> str | None:
    if choice.name == vendors.NONE:
        return f"the vendor is none ({choice.why})" if choice.named else choice.why
    rival = None if choice.named else choice.rival(engine)
    return rival and f"{rival} is installed and serves {choice.name} (DLPATCH_VENDOR={choice.name} overrides)"


def _why_skipped(selection: Selection, pack: Pack, patch: Patch) -> str | None:
    condition = patch.condition
    if switches.is_named_in(env.DISABLE, patch.id):
        return f"switched off by {env.DISABLE.name}"
    is_switched_on = switches.is_named_in(env.ENABLE, patch.id)
    wanted_vendors = condition.vendors or _vendors_with_workarounds(pack)
    # An adapter's optional patch can be switched on even where the engine drives the device.
    needs_adapter = registry.is_adapter(pack) and not (is_switched_on and patch.enabled is not True)
    if selection.left_because and (wanted_vendors or needs_adapter):
        return f"the device is left to the engine: {selection.left_because}"
    if wanted_vendors and selection.choice.name not in wanted_vendors:
        return f"for the vendor {' or '.join(wanted_vendors)}, not {selection.choice.name}"
    if not is_switched_on and patch.enabled is False:
        return f"off until it is named in {env.ENABLE.name}"
    if condition.versions and not condition.admits(_release_of(selection.engine, selection.version, patch)):
        selection.out_of_range.add(patch)
        return f"for {selection.engine} {condition.versions}, not {selection.version}"
    for name, wanted in condition.requires.items():
        unmet = _why_unmet(name, wanted, _facts_about(name, wanted, selection.vendor, patch), patch)
        if unmet is not None:
            return f"requires {name} {wanted}, but {unmet}"
    if not is_switched_on and not _is_enabled(patch):
        return f"not needed here; naming it in {env.ENABLE.name} switches it on"
    return None


def _vendors_with_workarounds(pack: Pack) -> tuple[str, ...]:
    """Returns the vendors that list the pack as a workaround. Its patches are for those vendors alone."""
    return tuple(vendor.name for vendor in vendors.loaded() if pack.module in vendor.workarounds.values())


def _is_enabled(patch: Patch) -> bool:
    try:
        return bool(patch.enabled() if callable(patch.enabled) else patch.enabled)
    except DlpatchError:
        raise
    except Exception as error:
        raise function_raised(patch, "Its enabled= function", error) from error


def _release_of(name: str, version: str | None, patch: Patch) -> str:
    """Returns the release that a package's version counts as. Raises `VersionError`, naming the patch."""
    try:
        return str(release(version or ""))
    except VersionError:
        problem = f"its version {version!r} is not a release number" if version else "it states no version"
        raise VersionError(
            f"Cannot tell whether {patch.id} applies to {patch.target}. That depends on the release of "
            f"{name}, but {problem}. Set DLPATCH_VERSIONS={name}=VERSION."
        ) from None


def _facts_about(name: str, wanted: str, vendor: Vendor | None, patch: Patch) -> Mapping[str, str]:
    """Returns the vendor's facts, or its capabilities if `name` asks for one."""
    facts = vendor.facts() if vendor else {}
    if name in facts or not name.startswith("has_"):
        return facts
    from dlpatch.vendors.traits import Capabilities

    known = Capabilities().as_facts()
    if name not in known or wanted.strip().lower() not in ("yes", "no"):
        raise DeclarationError(
            f"{patch.id} requires {name} {wanted!r}. A capability is one of {', '.join(known)}, "
            "with the value 'yes' or 'no'."
        )
    return vendor.capabilities().as_facts() if vendor else {name: ""}


def _why_unmet(name: str, wanted: str, facts: Mapping[str, str], patch: Patch) -> str | None:
    """Says why an item of `requires` is not met. It names a fact of the vendor, or else a package."""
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
                f"{patch.id} requires {name} {wanted!r}, which is not a version range such as '<2.9'."
            ) from None
        listed = wanted.lower().replace("!=", "").replace("==", "").replace(" ", "").split(",")
        is_met = (str(found).lower() in listed) != wanted.lstrip().startswith("!=")
    else:
        is_met = _release_of(name, found, patch) in admitted
    return None if is_met else f"it is {found}"


def _model_registry(selection: Selection) -> ModelRegistry:
    model = next(patch for patch in selection.patches if patch.kind == "model")
    for pack in registry.packs(selection.engine):
        for candidate in pack.registries:
            versions = candidate.condition.versions
            if versions is None or _release_of(selection.engine, selection.version, model) in versions:
                return candidate
    raise patch_error(
        [model.id],
        model.target,
        f"There is no model registry for {selection.engine} {selection.version}.",
        "Declare one with pack.model_registry.",
    )
