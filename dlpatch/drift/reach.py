"""Finds which parts of a pack's code each of its patches and features reaches."""

import ast
import inspect
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property

from dlpatch.base.modules import within
from dlpatch.drift.source.syntax import dotted, last_name
from dlpatch.drift.usage.code import PackCode, units_of
from dlpatch.drift.usage.frames import children
from dlpatch.packs.pack import Pack
from dlpatch.packs.patch import Feature, Patch

__all__ = ["Reach", "Unit", "code_of"]

#: A unit is the code that defines one top-level name: its module, and that name.
Unit = tuple[str, str]

# The name of a unit that stands for all of its module.
_WHOLE = "*"


class Reach:
    """Holds the graph of a pack's units.

    A use of a name reaches its whole module, because an import runs all of it. A module that declares patches
    is divided among them, name by name.
    """

    def __init__(self, pack: Pack, code: PackCode) -> None:
        self._pack, self._code = pack, code
        self._homes = {patch: _defined_at(patch.function) for patch in pack.patches}
        self._declaring = {module for patch, (module, _) in self._homes.items() if patch.kind != "model"}
        self._statements: dict[str, dict[str, list[ast.stmt]]] = {}
        self._edges: dict[Unit, list[Unit]] = {}
        self._owners: dict[Unit, list[Patch]] = {}
        self._by_code = {(place.module, place.path): f for f in pack.features for place in f.code}
        taken = self._from(unit for patch in pack.patches for unit in self._units_at(*self._homes[patch]))
        modules = dict.fromkeys([*code.entry_modules(), *sorted(self._declaring)])
        self._rest = [(m, name) for m in modules for name in self._units(m) if (m, name) not in taken]
        self.modules = sorted({module for module, _ in (*taken, *self._from(self._rest))})
        code.raise_faults()

    def home(self, patch: Patch) -> Unit:
        return self._homes[patch]

    def feature_of(self, patch: Patch) -> Feature | None:
        return patch.feature or self.feature_at(self._homes[patch])

    def needs(self, patches: Iterable[Patch], with_rest: bool) -> dict[Unit, list[Feature | None]]:
        """Maps each unit that the patches reach to the features that need it. None is the engine itself."""
        starts: dict[Feature | None, list[Unit]] = defaultdict(list)
        for patch in patches:
            starts[self.feature_of(patch)] += self._units_at(*self._homes[patch])
        starts[None] += self._rest if with_rest else ()
        found: dict[Unit, list[Feature | None]] = defaultdict(list)
        pending = [(unit, feature) for feature, units in starts.items() for unit in units]
        for unit, feature in pending:
            if (feature := self.feature_at(unit) or feature) not in found[unit]:
                found[unit].append(feature)
                pending += ((other, feature) for other in self._next(unit))
        return dict(found)

    @cached_property
    def eager_modules(self) -> set[str]:
        """Returns the modules of features that are imported even when the feature is not used."""
        found = [module for module in self.modules if not self.feature_at((module, ""))]
        for module in found:
            imports = (
                s
                for group in self._units(module).values()
                for s in group
                if isinstance(s, ast.Import | ast.ImportFrom)
            )
            places = (self._code.locate(name) for each in imports for name in self._names_in(module, each))
            found += {place[0] for place in places if place}.difference(found)
        return set(found)

    def patches_reaching(self, unit: Unit) -> list[Patch]:
        if unit not in self._owners:
            units = _closure([unit], lambda each: self._callers.get(each, ()))
            self._owners[unit] = [patch for each in units for patch in self._patches_at.get(each, ())]
        return self._owners[unit]

    @cached_property
    def _callers(self) -> dict[Unit, list[Unit]]:
        callers = defaultdict(list)
        for unit, others in self._edges.items():
            for other in others:
                callers[other].append(unit)
        return callers

    @cached_property
    def _patches_at(self) -> dict[Unit, list[Patch]]:
        patches = defaultdict(list)
        for patch, home in self._homes.items():
            for unit in self._units_at(*home):
                patches[unit].append(patch)
        return patches

    def feature_at(self, unit: Unit) -> Feature | None:
        module = unit[0]
        found = self._by_code.get(unit)
        while module and not found:
            found, module = self._by_code.get((module, "")), module.rpartition(".")[0]
        return found

    def _from(self, start: Iterable[Unit]) -> dict[Unit, None]:
        return _closure(start, self._next)

    def _units(self, module: str) -> dict[str, list[ast.stmt]]:
        if module not in self._statements:
            frame = self._code.module(module)
            self._statements[module] = {}
            for name, statement in units_of(frame) if frame else ():
                self._statements[module].setdefault(name, []).append(statement)
        return self._statements[module]

    def _units_at(self, module: str, name: str) -> list[Unit]:
        if module in self._declaring:
            return [(module, name)] if name and name in self._units(module) else []
        return [(module, _WHOLE)] if self._units(module) else []

    def _next(self, unit: Unit) -> list[Unit]:
        if unit not in self._edges:
            module, name = unit
            if name == _WHOLE:
                found = [(module, each) for each in self._units(module)]
                found += self._used_by(module, self._units(module).get(_WHOLE, []))
            else:
                found = self._used_by(module, self._units(module)[name])
            self._edges[unit] = list(dict.fromkeys(found))
        return self._edges[unit]

    def _used_by(self, module: str, statements: list[ast.stmt]) -> list[Unit]:
        names = dict.fromkeys(tuple(name) for each in statements for name in self._names_in(module, each))
        places = (
            self._code.locate(list(name)) for name in names if not within(".".join(name), self._pack.engine)
        )
        return [unit for place in places if place for unit in self._units_at(*place)]

    def _names_in(self, module: str, statement: ast.stmt) -> Iterator[list[str]]:
        """Yields the dotted names that a statement imports or mentions, also as text."""
        frame = self._code.module(module)
        assert frame
        nodes = list(_running_nodes(statement))
        local = defaultdict(list)
        for node in nodes:
            for bound, origin in frame.imports(node) if isinstance(node, ast.Import | ast.ImportFrom) else ():
                local[bound].append(origin)
                whole = f"{origin.module}.{origin.name}" if origin.name else getattr(origin.node, "name", "")
                yield whole.removesuffix(".*").split(".")
        for node in nodes:
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                parts = node.value.replace(":", ".").split(".")
                if len(parts) > 1 and all(part.isidentifier() for part in parts):
                    yield parts
            elif parts := dotted(node):
                if parts[0] in frame.origins:
                    yield [*module.split("."), parts[0]]
                for origin in local.get(parts[0]) or frame.origins.get(parts[0], []):
                    if origin.how == "imported":
                        yield [*origin.module.split("."), *filter(None, [origin.name]), *parts[1:]]


def code_of(function: object) -> object:
    """Returns the plain function or the class inside what a patch declares."""
    function = getattr(function, "fget", None) or getattr(function, "__func__", function)
    return inspect.unwrap(function) if inspect.isfunction(function) else function


def _closure(start: Iterable[Unit], following: Callable[[Unit], Iterable[Unit]]) -> dict[Unit, None]:
    reached = dict.fromkeys(start)
    pending = list(reached)
    for unit in pending:
        new = [other for other in following(unit) if other not in reached]
        reached.update(dict.fromkeys(new))
        pending += new
    return reached


def _running_nodes(statement: ast.stmt) -> Iterator[ast.AST]:
    """Yields the nodes of a statement, without annotations and `TYPE_CHECKING` blocks."""
    nodes: list[ast.AST] = [statement]
    for node in nodes:
        yield node
        if isinstance(node, ast.If) and last_name(node.test) == "TYPE_CHECKING":
            nodes += node.orelse
        elif not dotted(node):
            annotation = getattr(node, "annotation", None) or getattr(node, "returns", None)
            nodes += [child for child in children(node) if child is not annotation]


def _defined_at(function: object) -> Unit:
    """Returns the module and the top-level name that hold a patch's code."""
    if isinstance(function, str):
        module, _, path = function.partition(":")
    else:
        function = getattr(function, "fget", None) or getattr(function, "__func__", function)
        module, path = getattr(function, "__module__", None) or "", getattr(function, "__qualname__", "")
    return module, path.partition(".")[0]
