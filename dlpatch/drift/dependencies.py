"""Finds the seams of a pack in one release, and which of its patches and features depend on each."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from packaging.version import Version

from dlpatch.base.cache_dir import digest
from dlpatch.base.modules import within
from dlpatch.drift.reach import Reach, code_of
from dlpatch.drift.seams import ROLES_OF_PATCHES, ROLES_OF_USAGES, Dependency, Seam
from dlpatch.drift.source.reader import VALUE, Reader
from dlpatch.drift.usage import resolver
from dlpatch.drift.usage.code import PackCode
from dlpatch.drift.usage.finder import find_usages
from dlpatch.drift.usage.records import Usage
from dlpatch.errors import LockError
from dlpatch.packs.pack import Pack
from dlpatch.packs.patch import Patch, Target

__all__ = ["PackDependencies", "Seams"]


@dataclass
class Seams:
    """Holds a pack's seams in one release."""

    by_name: dict[str, Seam]
    #: The attributes whose objects have no known type, by name.
    untyped: dict[str, list[Dependency]]
    #: The pack's subclasses, by the engine's class that they derive from.
    subclasses: dict[str, list[Dependency]]


class PackDependencies:
    """Lists every engine name that a pack patches, imports, uses, overrides or watches.

    Raises LockError if the pack's source cannot be read.
    """

    def __init__(self, pack: Pack) -> None:
        if not pack.file:
            raise LockError(
                f"Pack {pack.name} cannot have a lock, because it is not declared in a file. "
                "Move it into a module."
            )
        self.pack = pack
        self.code = PackCode(pack.module, pack.file, pack.engine)
        self.reach = Reach(pack, self.code)
        self._stamps = dict(self.code.files.stamps)

    def seams(self, version: Version, reader: Reader, patches: Collection[Patch] | None = None) -> Seams:
        """Returns the seams of the patches, by default of all that the version selects."""
        admitted = [patch for patch in self.pack.patches if patch.condition.admits(version)]
        patches = admitted if patches is None else patches
        in_use = bool(patches) or not self.pack.patches
        needs = self.reach.needs(patches, with_rest=in_use)
        usages = [
            u
            for u in self._usages(admitted, reader)
            if (u.module, u.unit) in needs and u.guard != "types" and u.kind not in ("own", "own import")
        ]
        homes = {self.reach.home(patch) for patch in patches}
        derived = {(usage.seam, (usage.module, usage.unit)) for usage in usages if usage.kind == "derived"}

        grouped: dict[str, list[Dependency]] = defaultdict(list)
        untyped: dict[str, list[Dependency]] = defaultdict(list)
        subclasses: dict[str, list[Dependency]] = defaultdict(list)
        for target, dependency in self._declared(version, patches, in_use, derived):
            if within(target.module, self.pack.engine):
                grouped[str(target)].append(dependency)
        for usage in usages:
            unit = usage.module, usage.unit
            is_eager = usage.runs == "on import" and usage.module in self.reach.eager_modules
            dependency = Dependency(
                ROLES_OF_USAGES.get(usage.kind),
                usage.site,
                (None,) if is_eager and needs[unit] == [self.reach.feature_at(unit)] else tuple(needs[unit]),
                usage=usage,
                replaces=usage.kind in ("overridden", "patched") and self._replaces(usage, reader),
                is_required=usage.runs == "on call" and unit in homes,
            )
            group = (
                untyped if usage.kind == "untyped" else subclasses if usage.kind == "subclassed" else grouped
            )
            group[usage.seam].append(dependency)
        return Seams({name: Seam(name, grouped[name]) for name in sorted(grouped)}, untyped, subclasses)

    def owners(self, dependency: Dependency) -> list[Patch]:
        """Returns the patches that have the dependency. There are none if it is the whole pack's."""
        if usage := dependency.usage:
            return self.reach.patches_reaching((usage.module, usage.unit))
        return [dependency.patch] if dependency.patch else []

    def _declared(
        self,
        version: Version,
        patches: Collection[Patch],
        in_use: bool,
        derived: set[tuple[str, tuple[str, str]]],
    ) -> Iterator[tuple[Target, Dependency]]:
        for watch in self.pack.watches:
            if watch.condition.admits(version) and (in_use or watch.role == "watched"):
                yield watch.target, Dependency(watch.role, watch.site, (watch.feature,), is_required=True)
        for registry in self.pack.registries if in_use else ():
            if registry.condition.admits(version):
                yield registry.target, Dependency("imported", registry.site)
        for patch in (patch for patch in patches if patch.kind in ROLES_OF_PATCHES):
            features = (self.reach.feature_of(patch),)
            keeps_original = (
                patch.kind in ("wrap", "add") or (str(patch.target), self.reach.home(patch)) in derived
            )
            replaces = not keeps_original and not patch.independent
            yield (
                patch.target,
                Dependency(
                    ROLES_OF_PATCHES[patch.kind],
                    patch.site,
                    features,
                    patch,
                    None,
                    replaces,
                    patch.kind != "add",
                ),
            )
            if patch.kind == "add":
                owner = Target(patch.target.module, patch.target.path.rpartition(".")[0])
                yield owner, Dependency("imported", patch.site, features, patch, is_required=True)

    def _replaces(self, usage: Usage, reader: Reader) -> bool:
        if usage.calls_original or self.pack.interfaces & {usage.seam, usage.seam.rpartition(".")[0]}:
            return False
        reading = reader.read(usage.seam)
        # To assign to a variable replaces no code.
        return reading.signatures != (VALUE,) and not {"abstract", "hook"}.intersection(reading.traits)

    def _usages(self, patches: list[Patch], reader: Reader) -> list[Usage]:
        roles = [
            (
                (getattr(function, "__module__", ""), function.__code__.co_firstlineno),
                patch.kind,
                str(patch.target),
            )
            for patch in patches
            if patch.kind in ("wrap", "replace", "build") and within(patch.target.module, self.pack.engine)
            if hasattr(function := code_of(patch.function), "__code__")
        ]

        def find() -> list[Usage]:
            names = resolver.Resolver(self.code, reader)
            for place, kind, seam in roles:
                names.roles[place].append(resolver.Role(kind, seam))
            return find_usages(names, self.reach.modules)

        key, state = f"usages {self.pack.file}", digest(self._stamps, roles)
        if reader.answers.get(key, [None])[0] != state:
            reader.answers[key] = [state, [usage.as_data() for usage in find()]]
        return [Usage.from_data(data) for data in reader.answers[key][1]]
