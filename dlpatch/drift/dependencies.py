"""Finds the engine names that a pack depends on, and which of its patches depends on each."""

import ast
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal

from packaging.version import Version

from dlpatch.base.modules import within
from dlpatch.drift.pack_code import Name, PackCode, Unit, Use
from dlpatch.drift.source import signatures
from dlpatch.drift.source.syntax import Function, dotted, is_accessor
from dlpatch.errors import LockError
from dlpatch.packs.pack import Pack
from dlpatch.packs.patch import Condition, Patch, Target

__all__ = ["DECLARED", "Dependency", "PackDependencies", "Role", "Seam"]

Role = Literal["wrapped", "replaced", "built", "added", "watched", "imported", "overridden"]

_ROLES: dict[str, Role] = {"wrap": "wrapped", "replace": "replaced", "build": "built", "add": "added"}
DECLARED: frozenset[Role] = frozenset({*_ROLES.values(), "watched"})


@dataclass(frozen=True)
class Dependency:
    """A dependency is one use of one engine name by a patch, or by the whole pack if `patch` is None."""

    names: tuple[str, ...]  # `a.b.c` is `a:b` or `a.b:c`; only a release can tell
    role: Role
    patch: Patch | None
    condition: Condition = field(default_factory=Condition)
    use: Use | None = None
    override: str | None = None  # the signature of the overriding method


@dataclass
class Seam:
    """A seam is one name in the engine, with all of a pack's dependencies on it."""

    name: str
    dependencies: list[Dependency]

    @property
    def roles(self) -> set[Role]:
        return {dependency.role for dependency in self.dependencies}


class PackDependencies:
    """Lists every engine name that a pack patches, imports, overrides or watches.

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
        self._definitions = {patch: _defined_at(patch.function) for patch in pack.patches}
        self._declaring = {
            module for patch, (module, _) in self._definitions.items() if patch.kind != "model"
        }
        self._uses: dict[Unit, list[Use]] = {}
        self.all = [*self._declared(), *self._in_code()]

    def seams(
        self,
        version: Version,
        choose: Callable[[Dependency], str | None],
        patches: Collection[Patch] | None = None,
    ) -> list[Seam]:
        """Returns the seams of the patches, by default of all that the version selects.

        `choose` names the seam of a dependency, or returns None to leave it out.
        """
        if patches is None:
            patches = [patch for patch in self.pack.patches if patch.condition.admits(version)]
        in_use = bool(patches) or not self.pack.patches
        grouped = defaultdict(list)
        for dependency in self.all:
            selected = (
                dependency.patch in patches if dependency.patch else in_use or dependency.role == "watched"
            )
            if selected and dependency.condition.admits(version) and (name := choose(dependency)):
                grouped[name].append(dependency)
        return [Seam(name, dependencies) for name, dependencies in sorted(grouped.items())]

    def _declared(self) -> Iterator[Dependency]:
        declared: list[tuple[Target, Role, Patch | None, Condition]] = [
            *((watch.target, "watched", None, watch.condition) for watch in self.pack.watches),
            *((registry.target, "imported", None, registry.condition) for registry in self.pack.registries),
        ]
        for patch in self.pack.patches:
            if patch.kind in _ROLES:
                declared.append((patch.target, _ROLES[patch.kind], patch, Condition()))
            if patch.kind == "add":
                owner = Target(patch.target.module, patch.target.path.rpartition(".")[0])
                declared.append((owner, "imported", patch, Condition()))
        for target, role, user, condition in declared:
            if within(target.module, self.pack.engine):
                yield Dependency((str(target),), role, user, condition)

    def _in_code(self) -> Iterator[Dependency]:
        reached = {patch: self._reach(self._units_at(*place)) for patch, place in self._definitions.items()}
        taken = {unit for units in reached.values() for unit in units}
        modules = [*self.code.entry_modules(), *sorted(self._declaring)]
        rest = [unit for module in modules for unit in self.code.units(module).values() if unit not in taken]
        for patch, units in (*reached.items(), (None, self._reach(rest))):
            for unit in units:
                for use in self._uses[unit]:
                    if use.name.within(self.pack.engine):
                        yield Dependency(_possible_seams(use.name), "imported", patch, use=use)
                yield from self._overrides(unit, patch)

    def _units_at(self, module: str, name: str) -> list[Unit]:
        """Returns the code that a use of the name reaches.

        That is the whole module, because an import runs all of it. A module that declares patches is
        divided among them, name by name.
        """
        units = self.code.units(module)
        if module in self._declaring:
            return [units[name]] if name and name in units else []
        return list(units.values())

    def _reach(self, start: Iterable[Unit]) -> list[Unit]:
        reached = dict.fromkeys(start)
        queue = list(reached)
        for unit in queue:
            if unit not in self._uses:
                self._uses[unit] = list(self.code.uses(unit))
            for name in dict.fromkeys(use.name for use in self._uses[unit]):
                place = self.code.locate(name)
                new = [other for other in (self._units_at(*place) if place else ()) if other not in reached]
                reached.update(dict.fromkeys(new))
                queue += new
        return queue

    def _overrides(self, unit: Unit, patch: Patch | None) -> Iterator[Dependency]:
        for node, _ in unit.nodes:
            if isinstance(node, ast.ClassDef):
                bases, methods = self._bases_and_methods(node, unit, patch, ())
                for base in bases:
                    for method, signature in methods.items():
                        yield Dependency((f"{base}.{method}",), "overridden", patch, override=signature)

    def _bases_and_methods(
        self, node: ast.ClassDef, unit: Unit, patch: Patch | None, subclasses: tuple[ast.ClassDef, ...]
    ) -> tuple[list[str], dict[str, str | None]]:
        """Returns the engine's classes that a class derives from, and the methods that the pack gives it."""
        bases: list[str] = []
        methods: dict[str, str | None] = {}
        for base in reversed(node.bases if node not in subclasses else []):
            base = base.value if isinstance(base, ast.Subscript) else base
            if (
                patch
                and patch.kind == "build"
                and dotted(base) == _first_parameter(patch, unit)
                and within(patch.target.module, self.pack.engine)
            ):
                bases.append(str(patch.target))
            for name in unit.resolve(base):
                for origin in self._origins(name, unit, ()):
                    if isinstance(origin, Name):
                        bases.append(_possible_seams(origin)[-1])
                    else:
                        more_bases, more_methods = self._bases_and_methods(
                            *origin, patch, (*subclasses, node)
                        )
                        bases += more_bases
                        methods |= more_methods
        for member in node.body:
            if isinstance(member, Function) and not is_accessor(member):
                methods[member.name] = signatures.of_function(member)
        return bases, methods

    def _origins(
        self, name: Name, near: Unit, visited: tuple[Name, ...]
    ) -> Iterator[Name | tuple[ast.ClassDef, Unit]]:
        """Yields the engine's names and the pack's classes that a base class may stand for."""
        if name.within(self.pack.engine):
            yield name
        elif name not in visited and (place := self.code.locate(name)):
            module, top = place
            unit = self.code.units(module).get(top, near)
            for node, _ in unit.nodes:
                if isinstance(node, ast.ClassDef) and node.name == top:
                    yield node, unit
                elif isinstance(node, ast.Assign) and dotted(node.targets[0]) == [top]:
                    for aliased in unit.resolve(node.value):
                        yield from self._origins(aliased, unit, (*visited, name))
            for imported in unit.imports.get(top, []):
                yield from self._origins(imported, unit, (*visited, name))


def _possible_seams(name: Name) -> tuple[str, ...]:
    parts = name.parts
    splits = tuple(f"{'.'.join(parts[:cut])}:{parts[cut]}" for cut in range(name.depth, len(parts)))
    return splits or (".".join(parts),)


def _defined_at(function: object) -> tuple[str, str]:
    """Returns the module and the top-level name that hold a patch's code."""
    if isinstance(function, str):
        module, _, path = function.partition(":")
    else:
        function = getattr(function, "fget", None) or getattr(function, "__func__", function)
        module, path = getattr(function, "__module__", None) or "", getattr(function, "__qualname__", "")
    return module, path.partition(".")[0]


def _first_parameter(patch: Patch, unit: Unit) -> list[str] | None:
    """Returns the name that a `build` patch gives the original, if `unit` is in that patch's module."""
    code = getattr(patch.function, "__code__", None)
    return list(code.co_varnames[:1]) if code and unit.module == _defined_at(patch.function)[0] else None
