"""Writes patched values and their aliases, and restores the originals."""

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
from dlpatch.patching.aliases import Aliases, has_one_name
from dlpatch.patching.attributes import (
    ABSENT,
    is_definition,
    module_names,
    own_value,
    pickle_name,
    resolve,
)
from dlpatch.patching.compose import Approve, OriginalAttribute, compose
from dlpatch.patching.failures import no_attribute

__all__ = ["PatchedAttributes"]


@dataclass(eq=False)
class _Entry:
    """An entry tracks one patched object. All names of a module-level function or class share one."""

    attribute: OriginalAttribute
    #: Whether it is a module-level function or class, which other modules may have imported.
    has_aliases: bool
    #: Whether no other name held it when it was found. Later imports are rebound as they end.
    is_alone: bool = False
    #: Each patch of this object, with the owner and the name that its target resolved to.
    locations: dict[Patch, tuple[Any, str]] = field(default_factory=dict)
    #: The patches that `value` holds.
    applied: frozenset[Patch] = frozenset()
    value: Any = ABSENT
    #: The attributes that were set to `value`, each with its owner and its earlier value.
    written: dict[tuple[int, str], tuple[Any, Any]] = field(default_factory=dict)
    #: Names that held `value` already, because a patch may point to another class of the engine.
    earlier_names: set[tuple[str, str]] = field(default_factory=set)
    #: Earlier values, so that going back to a set of patches gives the very same object.
    values: dict[frozenset[Patch], Any] = field(default_factory=dict)


class PatchedAttributes:
    """Brings the attributes of imported modules in line with a set of patches."""

    def __init__(self, is_pack_code: Callable[[str], bool], approve: Approve) -> None:
        self._is_pack_code, self._approve = is_pack_code, approve
        # By the id() of the owner and the name. A reload leaves several in one place.
        self._entries: dict[tuple[int, str], list[_Entry]] = {}
        # The entries whose patches may have changed since they were last composed.
        self._changed: dict[_Entry, None] = {}
        self._entry_by_patch: dict[Patch, _Entry] = {}
        self._composing: set[_Entry] = set()
        # The keys are the id() of patched values and of originals. The entries keep both alive.
        self._by_value: dict[int, _Entry] = {}
        self._by_original: dict[int, _Entry] = {}
        self._kept_classes: dict[tuple[Patch, int], tuple[type, type]] = {}

    def is_applied(self, patch: Patch) -> bool:
        return patch in self._entry_by_patch and patch in self._entry_by_patch[patch].applied

    def is_overwritten(self, patch: Patch) -> bool:
        """Tells whether other code has since put a value of its own in the target's place."""
        entry = self._entry_by_patch.get(patch)
        return entry is not None and own_value(*entry.locations[patch]) is not entry.value

    def forget(self, patches: Iterable[Patch]) -> None:
        """Has targets resolved again, since their module ran again. Its old objects stay patched."""
        for patch in patches:
            self._entry_by_patch.pop(patch, None)

    def reconcile(self, wanted: Iterable[Patch], is_ready: Callable[[str], bool]) -> None:
        """Applies the wanted patches whose modules are ready, and removes all that are not wanted.

        It may raise `PatchError` halfway. Calling it with the earlier patches then undoes that half.
        """
        wanted = set(wanted)
        self._keep_only(wanted)
        self.apply([patch for patch in wanted if is_ready(patch.target.module)])

    def apply(self, patches: Iterable[Patch]) -> None:
        """Applies patches whose modules are ready, beside the others. It may raise `PatchError` halfway."""
        ready = sorted(patches, key=_additions_first)
        # A class is replaced before its methods are looked up.
        for depth in sorted({_depth(patch) for patch in ready}):
            self._refresh_all()
            for patch in ready:
                if _depth(patch) == depth and not self._is_being_built(patch.target):
                    self._assign(patch)
        self._refresh_all()
        self._drop_empty()

    def replaces_class(self, patches: Iterable[Patch]) -> bool:
        """Tells whether one of the patches has put another class in place, which others may lead into."""
        entries = (self._entry_by_patch.get(patch) for patch in patches)
        return any(entry and isinstance(entry.value, type) for entry in entries)

    def withdraw(self, kept: set[Patch]) -> None:
        """Removes all other patches. A kept one that fails without them is off until `reconcile`."""
        self._keep_only(kept)
        aliases = Aliases()
        for entry in list(self._changed):
            if entry.applied != entry.locations.keys() and entry not in self._composing:
                try:
                    self._refresh(entry, aliases)
                except PatchError:
                    self._entry_by_patch = {
                        patch: place for patch, place in self._entry_by_patch.items() if place is not entry
                    }
                    entry.locations = {}
                    self._restore(entry, aliases)
        self._drop_empty()

    def _keep_only(self, wanted: set[Patch]) -> None:
        self._entry_by_patch = {
            patch: entry for patch, entry in self._entry_by_patch.items() if patch in wanted
        }
        for entry in (entry for entries in self._entries.values() for entry in entries):
            entry.locations = {patch: place for patch, place in entry.locations.items() if patch in wanted}
            self._changed[entry] = None

    def _is_being_built(self, target: Target) -> bool:
        """Tells whether a `build` function for the target is running. Its imports lead back here."""
        holders = (patch.target for entry in self._composing for patch in entry.locations)
        return any(within(str(target), str(holder)) for holder in holders)

    def _drop_empty(self) -> None:
        for entry in [entry for entry in self._changed if entry.applied == entry.locations.keys()]:
            del self._changed[entry]
            if not entry.applied:
                self._drop(entry)

    def rebind_aliases(self, module_name: str) -> None:
        """Replaces the originals that a newly imported module has copied with their patched values."""
        if self._by_original:
            for name, value in module_names(module_name):
                entry = self._by_original.get(id(value))
                if entry and entry.applied and self._is_engine_code(module_name, entry.applied):
                    self._write(entry, sys.modules[module_name], name)

    def _assign(self, patch: Patch) -> None:
        known = self._entry_by_patch.get(patch)
        if known is not None and not _depth(patch):
            return
        is_alone = has_one_name(patch.target.module, patch.target.path)
        owner, name, value = resolve(patch.id, patch.target, may_be_absent=True)
        if known is not None:
            if known.locations[patch][0] is owner:
                return
            del known.locations[patch]
            self._changed[known] = None
        entry = self._entry_for(owner, name, value)
        if patch.kind == "add" and (entry.attribute.original if entry else value) is not ABSENT:
            raise patch_error(
                [patch.id],
                patch.target,
                f"{name} already exists, and pack.add needs a new name.",
                "Give the patch a versions= range that ends before this release, or use pack.replace.",
            )
        if patch.kind != "add" and value is ABSENT and not (entry and entry.locations):
            raise no_attribute(patch.id, patch.target, owner, name)
        if entry is None:
            entry = self._new_entry(patch, owner, name, value)
            entry.is_alone = is_alone
        entry.locations[patch] = (owner, name)
        self._changed[entry] = None
        self._entry_by_patch[patch] = entry
        if entry.applied == entry.locations.keys():
            self._write(entry, owner, name)

    def _entry_for(self, owner: Any, name: str, value: Any) -> _Entry | None:
        if isinstance(owner, ModuleType):
            shared = self._by_value.get(id(value)) or self._by_original.get(id(value))
            if shared is not None:
                return shared
        for entry in self._entries.get((id(owner), name), ()):
            is_current = own_value(owner, name) is entry.value
            if is_current if entry.applied else (entry.locations or value is entry.attribute.original):
                return entry
        return None

    def _new_entry(self, patch: Patch, owner: Any, name: str, value: Any) -> _Entry:
        if patch.target.module == "torch":
            _keep_device_contexts_working(owner)
        has_aliases = isinstance(owner, ModuleType) and is_definition(value)
        inherited = isinstance(owner, type) and value is not ABSENT and name not in vars(owner)
        entry = _Entry(
            OriginalAttribute(owner, name, value, inherited, pickle_name(patch, owner, name, value)),
            has_aliases,
        )
        if (patch, id(value)) in self._kept_classes:
            entry.attribute.built[patch] = self._kept_classes.pop((patch, id(value)))[1]
        self._entries.setdefault((id(owner), name), []).append(entry)
        if has_aliases:
            self._by_original[id(value)] = entry
        return entry

    def _refresh_all(self) -> None:
        aliases = Aliases()
        for entry in list(self._changed):
            if entry.applied != entry.locations.keys() and entry not in self._composing:
                self._refresh(entry, aliases)

    def _refresh(self, entry: _Entry, aliases: Aliases) -> None:
        patches = frozenset(entry.locations)
        if patches and patches not in entry.values:
            self._composing.add(entry)
            try:
                entry.values[patches] = compose(
                    entry.attribute,
                    list(patches),
                    lambda module: self._is_engine_code(module, patches),
                    self._approve,
                )
            finally:
                self._composing.discard(entry)
        # A `build` function may import modules that copy the original, or return what the engine has already.
        is_alone = (
            entry.is_alone and len(entry.values) == 1 and all(patch.kind != "build" for patch in patches)
        )
        is_alone, entry.is_alone = is_alone and not isinstance(entry.values.get(patches), type), False
        self._restore(entry, aliases)
        if not patches:
            return
        entry.applied, entry.value = patches, entry.values[patches]
        if entry.has_aliases and entry.value is not entry.attribute.original:
            entry.earlier_names = set(() if is_alone else self._engine_names(entry, entry.value, aliases))
            if is_definition(entry.value) and not entry.earlier_names:
                self._by_value[id(entry.value)] = entry
            for module_name, name in (
                () if is_alone else self._engine_names(entry, entry.attribute.original, aliases)
            ):
                self._write(entry, sys.modules[module_name], name)
                aliases.add(module_name, name, entry.value)
        for patch, (owner, name) in entry.locations.items():
            if self._entry_by_patch.get(patch) is entry or not _was_reloaded(entry, owner, name):
                self._write(entry, owner, name)

    def _engine_names(self, entry: _Entry, wanted: Any, aliases: Aliases) -> list[tuple[str, str]]:
        """Returns the module-level names in the engine's package that hold this object."""
        names = aliases.find(wanted, tuple(sorted({patch.engine for patch in entry.applied})))
        return [(module, name) for module, name in names if self._is_engine_code(module, entry.applied)]

    def _write(self, entry: _Entry, owner: Any, name: str) -> None:
        before = own_value(owner, name)
        if before is entry.value:
            return
        try:
            wrapt.apply_patch(owner, name, entry.value)
        except (AttributeError, TypeError) as error:
            patch = min(entry.locations, key=lambda patch: patch.id)
            raise patch_error(
                [patch.id],
                patch.target,
                f"The attribute cannot be set ({error}).",
                "Patch its caller, or the object that holds it.",
            ) from None
        entry.written[id(owner), name] = (owner, before)

    def _restore(self, entry: _Entry, aliases: Aliases) -> None:
        if not entry.applied:
            return
        for (_, name), (owner, before) in entry.written.items():
            # Something else may have been put there since, for example by a reload.
            if own_value(owner, name) is not entry.value:
                continue
            if before is ABSENT:
                delattr(owner, name)
            else:
                wrapt.apply_patch(owner, name, before)
                if isinstance(owner, ModuleType):
                    aliases.add(owner.__name__, name, before)
        if entry.has_aliases and entry.value is not entry.attribute.original:
            # Modules that were imported while the patch was on copied the patched value.
            for module_name, name in self._engine_names(entry, entry.value, aliases):
                if (module_name, name) not in entry.earlier_names and is_definition(entry.value):
                    vars(sys.modules[module_name])[name] = entry.attribute.original
                    aliases.add(module_name, name, entry.attribute.original)
        self._by_value.pop(id(entry.value), None)
        entry.applied, entry.value, entry.written = frozenset(), ABSENT, {}

    def _drop(self, entry: _Entry) -> None:
        place = id(entry.attribute.owner), entry.attribute.name
        self._entries[place].remove(entry)
        if not self._entries[place]:
            del self._entries[place]
        if self._by_original.get(id(entry.attribute.original)) is entry:
            del self._by_original[id(entry.attribute.original)]
        # Subclasses made meanwhile derive from the built class, so applying again must bring that one back.
        for patch, value in entry.attribute.built.items():
            if isinstance(value, type) and type.__subclasses__(value):
                self._kept_classes[patch, id(entry.attribute.original)] = (entry.attribute.original, value)

    def _is_engine_code(self, module: str, patches: Iterable[Patch]) -> bool:
        return any(within(module, patch.engine) for patch in patches) and not self._is_pack_code(module)


def _keep_device_contexts_working(torch: Any) -> None:
    """Uses `with torch.device(...)` once. It lists torch's factories then, and would miss a patched one."""
    if isinstance(torch, ModuleType) and hasattr(getattr(torch, "device", None), "__enter__"):
        with torch.device("cpu"):
            torch.empty(0)


def _depth(patch: Patch) -> int:
    return patch.target.path.count(".")


def _additions_first(patch: Patch) -> tuple[bool, str]:
    return patch.kind != "add", patch.id


def _was_reloaded(entry: _Entry, owner: Any, name: str) -> bool:
    """Tells whether a reload has put a newer object in the place of the entry's original."""
    own = own_value(owner, name)
    return own is not ABSENT and own is not entry.attribute.original
