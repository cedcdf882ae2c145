"""Writes patched values and their aliases, and takes them back."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import wrapt

from dlpatch.base.modules import within
from dlpatch.errors import PatchError, patch_error
from dlpatch.packs.patch import Patch, Target
from dlpatch.patching.attributes import (
    ABSENT,
    is_definition,
    module_names,
    no_attribute,
    own_value,
    pickle_home,
    resolve,
)
from dlpatch.patching.compose import Slot, compose

__all__ = ["Sites"]


@dataclass(eq=False)
class _Site:
    """One patched object. A module-level function or class is one site under all of its names."""

    slot: Slot
    is_shared: bool
    #: Each patch that leads here, and the attribute through which it does.
    members: dict[Patch, tuple[Any, str]] = field(default_factory=dict)
    #: The patches that `value` holds.
    applied: frozenset[Patch] = frozenset()
    value: Any = ABSENT
    #: Attributes that hold `value`, and what each held of its own before.
    written: dict[tuple[int, str], tuple[Any, Any]] = field(default_factory=dict)
    #: Names that held `value` before it was this site's, since a patch may point to an engine's class.
    held_before: set[tuple[str, str]] = field(default_factory=set)
    #: Earlier values, so that going back to a set of patches gives the very same object.
    values: dict[frozenset[Patch], Any] = field(default_factory=dict)


class Sites:
    """Brings the attributes of imported modules in line with a set of patches."""

    def __init__(self, is_pack_code: Callable[[str], bool]) -> None:
        self._is_pack_code = is_pack_code
        self._sites: list[_Site] = []
        self._placed: dict[Patch, _Site] = {}
        self._composing: set[_Site] = set()
        # By id(): patched values, and the originals of shared sites. The sites keep both alive.
        self._by_value: dict[int, _Site] = {}
        self._by_original: dict[int, _Site] = {}
        self._kept_classes: dict[tuple[Patch, int], tuple[type, type]] = {}

    def holds(self, patch: Patch) -> bool:
        return patch in self._placed and patch in self._placed[patch].applied

    def is_overwritten(self, patch: Patch) -> bool:
        """Whether other code has since put a value of its own in the target's place."""
        site = self._placed.get(patch)
        return site is not None and own_value(*site.members[patch]) is not site.value

    def forget(self, module: str) -> None:
        """The module ran again, so its names are resolved anew. Its earlier objects stay patched."""
        self._placed = {patch: site for patch, site in self._placed.items() if patch.target.module != module}

    def reconcile(self, wanted: Iterable[Patch], is_ready: Callable[[str], bool]) -> None:
        """Applies the wanted patches whose modules are ready, and removes all that are not wanted.

        Raises `PatchError` part of the way; reconciling with the earlier set then takes it back.
        """
        wanted = set(wanted)
        self._keep_only(wanted)
        ready = sorted((patch for patch in wanted if is_ready(patch.target.module)), key=_placing_order)
        # A class is replaced before its methods are looked up.
        for depth in sorted({_depth(patch) for patch in ready}):
            self._refresh_all()
            for patch in ready:
                if _depth(patch) == depth and not self._is_being_built(patch.target):
                    self._place(patch)
        self._refresh_all()
        self._drop_empty()

    def withdraw(self, kept: set[Patch]) -> None:
        """Removes the other patches. A kept one that no longer stands without them waits for `reconcile`."""
        self._keep_only(kept)
        for site in list(self._sites):
            if site.applied != site.members.keys() and site not in self._composing:
                try:
                    self._refresh(site)
                except PatchError:
                    self._placed = {patch: at for patch, at in self._placed.items() if at is not site}
                    site.members = {}
                    self._take_back(site)
        self._drop_empty()

    def _keep_only(self, wanted: set[Patch]) -> None:
        self._placed = {patch: site for patch, site in self._placed.items() if patch in wanted}
        for site in self._sites:
            site.members = {patch: at for patch, at in site.members.items() if patch in wanted}

    def _is_being_built(self, target: Target) -> bool:
        """A builder may import a module, whose import comes back here before the builder has returned."""
        holders = (patch.target for site in self._composing for patch in site.members)
        return any(within(str(target), str(holder)) for holder in holders)

    def _drop_empty(self) -> None:
        for site in [site for site in self._sites if not site.members and not site.applied]:
            self._drop(site)

    def rebind_aliases(self, module_name: str) -> None:
        """Gives a module that was just imported the patched values of what it copied."""
        if self._by_original:
            for name, value in module_names(module_name):
                site = self._by_original.get(id(value))
                if site and site.applied and self._is_engine_code(module_name, site.applied):
                    self._write(site, sys.modules[module_name], name)

    def _place(self, patch: Patch) -> None:
        known = self._placed.get(patch)
        if known is not None and not _depth(patch):
            return
        owner, name, value = resolve(patch.id, patch.target, may_be_absent=True)
        if known is not None:
            if known.members[patch][0] is owner:
                return
            del known.members[patch]
        site = self._site_holding(owner, name, value)
        if patch.kind == "add" and (site.slot.original if site else value) is not ABSENT:
            raise patch_error(
                [patch.id],
                patch.target,
                found=f"that {name} already exists",
                expected="a new name",
                remedy="Give the patch a versions= range that ends before this release, use pack.replace",
            )
        if patch.kind != "add" and value is ABSENT and not (site and site.members):
            raise no_attribute(patch.id, patch.target, owner, name)
        if site is None:
            site = self._new_site(patch, owner, name, value)
        site.members[patch] = (owner, name)
        self._placed[patch] = site
        if site.applied == site.members.keys():
            self._write(site, owner, name)

    def _site_holding(self, owner: Any, name: str, value: Any) -> _Site | None:
        if isinstance(owner, ModuleType):
            shared = self._by_value.get(id(value)) or self._by_original.get(id(value))
            if shared is not None:
                return shared
        for site in self._sites:
            if site.slot.owner is owner and site.slot.name == name:
                own = own_value(owner, name)
                if (own is site.value) if site.applied else (site.members or value is site.slot.original):
                    return site
        return None

    def _new_site(self, patch: Patch, owner: Any, name: str, value: Any) -> _Site:
        if patch.target.module == "torch":
            _keep_device_contexts_working(owner)
        is_shared = isinstance(owner, ModuleType) and is_definition(value)
        inherited = isinstance(owner, type) and value is not ABSENT and name not in vars(owner)
        site = _Site(Slot(owner, name, value, inherited, pickle_home(patch, owner, name, value)), is_shared)
        if (patch, id(value)) in self._kept_classes:
            site.slot.built[patch] = self._kept_classes.pop((patch, id(value)))[1]
        self._sites.append(site)
        if is_shared:
            self._by_original[id(value)] = site
        return site

    def _refresh_all(self) -> None:
        for site in list(self._sites):
            if site.applied != site.members.keys() and site not in self._composing:
                self._refresh(site)

    def _refresh(self, site: _Site) -> None:
        patches = frozenset(site.members)
        if patches and patches not in site.values:
            self._composing.add(site)
            try:
                site.values[patches] = compose(
                    site.slot, list(patches), lambda module: self._is_engine_code(module, patches)
                )
            finally:
                self._composing.discard(site)
        self._take_back(site)
        if not patches:
            return
        site.applied, site.value = patches, site.values[patches]
        if site.is_shared and site.value is not site.slot.original:
            site.held_before = set(self._engine_names(site, site.value))
            if is_definition(site.value) and not site.held_before:
                self._by_value[id(site.value)] = site
            for module_name, name in self._engine_names(site, site.slot.original):
                self._write(site, sys.modules[module_name], name)
        for patch, (owner, name) in site.members.items():
            if self._placed.get(patch) is site or not _is_stale(site, owner, name):
                self._write(site, owner, name)

    def _engine_names(self, site: _Site, wanted: Any) -> list[tuple[str, str]]:
        """The module-level names in the engine's package that hold this object."""
        prefixes = tuple(patch.engine for patch in site.applied)
        return [
            (module, name)
            for module in list(sys.modules)
            if module.startswith(prefixes) and self._is_engine_code(module, site.applied)
            for name, value in module_names(module)
            if value is wanted
        ]

    def _write(self, site: _Site, owner: Any, name: str) -> None:
        before = own_value(owner, name)
        if before is site.value:
            return
        try:
            wrapt.apply_patch(owner, name, site.value)
        except (AttributeError, TypeError) as error:
            patch = min(site.members, key=lambda patch: patch.id)
            raise patch_error(
                [patch.id],
                patch.target,
                found=f"an attribute that cannot be set ({error})",
                expected="a writable one",
                remedy="Patch its caller or its holder",
            ) from None
        site.written[id(owner), name] = (owner, before)

    def _take_back(self, site: _Site) -> None:
        if not site.applied:
            return
        for (_, name), (owner, before) in site.written.items():
            # Something else may have been put there since, by a reload for one.
            if own_value(owner, name) is not site.value:
                continue
            if before is ABSENT:
                delattr(owner, name)
            else:
                wrapt.apply_patch(owner, name, before)
        if site.is_shared and site.value is not site.slot.original:
            # Modules that were imported while the patch was on copied the patched value.
            for module_name, name in self._engine_names(site, site.value):
                if (module_name, name) not in site.held_before and is_definition(site.value):
                    vars(sys.modules[module_name])[name] = site.slot.original
        self._by_value.pop(id(site.value), None)
        site.applied, site.value, site.written = frozenset(), ABSENT, {}

    def _drop(self, site: _Site) -> None:
        self._sites.remove(site)
        if self._by_original.get(id(site.slot.original)) is site:
            del self._by_original[id(site.slot.original)]
        # Subclasses made meanwhile derive from the built class, so applying again must bring that one back.
        for patch, value in site.slot.built.items():
            if isinstance(value, type) and type.__subclasses__(value):
                self._kept_classes[patch, id(site.slot.original)] = (site.slot.original, value)

    def _is_engine_code(self, module: str, patches: Iterable[Patch]) -> bool:
        return any(within(module, patch.engine) for patch in patches) and not self._is_pack_code(module)


def _keep_device_contexts_working(torch: Any) -> None:
    """`with torch.device(...)` lists torch's factories on first use, and would miss one that is patched."""
    if isinstance(torch, ModuleType) and hasattr(getattr(torch, "device", None), "__enter__"):
        with torch.device("cpu"):
            torch.empty(0)


def _depth(patch: Patch) -> int:
    return patch.target.path.count(".")


def _placing_order(patch: Patch) -> tuple[bool, str]:
    return patch.kind != "add", patch.id


def _is_stale(site: _Site, owner: Any, name: str) -> bool:
    """Whether a reload has put a newer object where the site's was."""
    own = own_value(owner, name)
    return own is not ABSENT and own is not site.slot.original
