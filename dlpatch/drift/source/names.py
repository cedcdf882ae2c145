"""Follows a name through a release's imports, aliases and base classes to its definition."""

import ast
import contextlib
import re
from collections.abc import Iterator
from typing import TypeVar

from dlpatch.drift.source.definitions import Definition, External, Module, Resolved, Unknown
from dlpatch.drift.source.files import Files
from dlpatch.drift.source.scopes import STAR, Binding, Scope, SourceText
from dlpatch.drift.source.syntax import dotted, last_name, parse

__all__ = ["Names", "absolute_module", "any_unknown", "linearise"]

Ancestor = TypeVar("Ancestor")

_MAKES_NAMES = re.compile(
    rb"\b(globals|vars)\(\)\s*(\[|\.update|\.setdefault)|\bexec\(|sys\.modules\[__name__\]"
)
_BASES_WITHOUT_METHODS = {"object", "ABC", "Generic", "Protocol"}


class Names:
    """Resolves names in one release.

    A lookup returns a list of candidates. It is empty if the name is missing, and has several if `if` or
    `try` chooses between definitions.
    """

    def __init__(self, files: Files, package: str) -> None:
        self.files = files
        self.package = package
        self._modules: dict[str, list[Resolved]] = {}
        self._definitions: dict[Binding, Definition] = {}
        self._orders: dict[Definition, list[Definition | External]] = {}
        self._following: set[object] = set()

    def resolve(self, module: str, path: list[str]) -> list[Resolved]:
        return self._descend(self.module(module), path)

    def module(self, name: str) -> list[Resolved]:
        if not f"{name}.".startswith(f"{self.package}."):
            return [External(name)]
        if name not in self._modules:
            self._modules[name] = self._load(name)
        return self._modules[name]

    @contextlib.contextmanager
    def passing(self, module: str) -> Iterator[None]:
        """Forgets the module afterwards, unless it was known before. A search of all modules uses it."""
        was_known, definitions, orders = module in self._modules, len(self._definitions), len(self._orders)
        modules = len(self._modules)
        yield
        if not was_known:
            for table, size in (
                (self._modules, modules),
                (self._definitions, definitions),
                (self._orders, orders),
            ):
                while len(table) > size:
                    table.popitem()

    def for_types(self, module: Module, name: str) -> list[Resolved]:
        """Resolves a module's name as an annotation would, which also sees `TYPE_CHECKING` blocks."""
        found = self._lookup(module, module.scope, name)
        if not found and module.scope.for_types:
            return self._lookup(module, module.scope.for_types, name)
        return found

    def expression(self, node: ast.expr, at: Definition) -> list[Resolved]:
        """Resolves a dotted name that is used in a definition's own statement."""
        if not (parts := dotted(node)):
            return []
        head = self._lookup(at.module, at.scope, parts[0], at.binding.position, at.owner)
        if not head and at.scope is not at.module.scope:
            head = self._lookup(at.module, at.module.scope, parts[0])
        return self._descend(head, parts[1:])

    def mro(self, owner: Definition) -> list[Definition | External]:
        """Returns a class and its ancestors, in method resolution order."""
        assert isinstance(owner.node, ast.ClassDef)
        if owner in self._orders:
            return self._orders[owner]
        chains: list[list[Definition | External]] = []
        with self._once(("bases", owner)) as first:
            for base in owner.node.bases if first else ():
                found = self.expression(base.value if isinstance(base, ast.Subscript) else base, owner)
                if classes := [m for m in found if isinstance(m, Definition) and m.is_class]:
                    chains.append(self.mro(classes[0]))
                elif last_name(base) not in _BASES_WITHOUT_METHODS:
                    chains.append(
                        [next((m for m in found if isinstance(m, External)), External(ast.unparse(base)))]
                    )
        order = linearise(owner, chains)
        if first:
            self._orders[owner] = order
        return order

    def own_member(self, owner: Definition, name: str) -> list[Resolved]:
        assigned_later = self._lookup(owner.module, owner.module.scope, f"{owner.name}.{name}")
        return assigned_later or self._lookup(owner.module, owner.members, name, owner=owner)

    def _load(self, name: str) -> list[Resolved]:
        folder = name.replace(".", "/")
        for path in (f"{folder}/__init__.py", f"{folder}.py"):
            if (source := self.files.read(path)) is not None:
                try:
                    text = SourceText(source)
                    return [Module(name, path != f"{folder}.py", text, Scope(parse(source).body, text))]
                except SyntaxError as error:
                    return [Unknown(f"this Python cannot parse {path} ({error})", is_fault=True)]
        if self.files.has_compiled(folder):
            return [Unknown(f"{name} is a compiled module")]
        empty = SourceText(b"")
        return [Module(name, True, empty, Scope([], empty))] if self.files.has_folder(folder) else []

    def _descend(self, candidates: list[Resolved], path: list[str]) -> list[Resolved]:
        for name in path:
            candidates = [found for candidate in candidates for found in self._attribute(candidate, name)]
        return list(dict.fromkeys(candidates))

    def _attribute(self, owner: Resolved, name: str) -> list[Resolved]:
        if isinstance(owner, Unknown):
            return [owner]
        if isinstance(owner, External):
            return [External(f"{owner.name}.{name}")]
        if isinstance(owner, Module):
            return self._global(owner, name)
        if not owner.is_class:
            return [Unknown(f"`{name}` belongs to an object that is made at run time")]
        mro = self.mro(owner)
        for ancestor in mro:
            if isinstance(ancestor, Definition) and (found := self.own_member(ancestor, name)):
                return found
        external = ", ".join(ancestor.name for ancestor in mro if isinstance(ancestor, External))
        return (
            [Unknown(f"it is not defined there, but may be inherited from {external}", True)]
            if external
            else []
        )

    def _global(self, module: Module, name: str) -> list[Resolved]:
        found = self._lookup(module, module.scope, name)
        if not found and module.is_package:
            found = self.module(f"{module.name}.{name}")
        if found:
            return found
        if module.scope.is_lazy or _MAKES_NAMES.search(module.text.source):
            return [Unknown(f"{module.name} makes names at run time")]
        for star in module.scope.latest_first(STAR):
            with self._once(("unread", star)) as first:
                for origin in self.module(_imported_module(module, star)) if first else ():
                    if not isinstance(origin, Module) or any_unknown(self._global(origin, name)):
                        return [Unknown(f"it may come from `{ast.unparse(star.parse())}` in {module.name}")]
        return []

    def _lookup(
        self,
        module: Module,
        scope: Scope,
        name: str,
        before: int | None = None,
        owner: Definition | None = None,
    ) -> list[Resolved]:
        candidates: list[Resolved] = []
        for binding in scope.latest_first(name, before):
            if binding.kind is ast.Delete:
                if binding.conditions:
                    continue
                break
            with self._once((binding, name)) as first:
                found = self._follow(Definition(module, scope, binding, name, owner)) if first else []
            candidates += reversed(found)
            passes_on = binding.modifies or (binding.alias and not found)
            if not binding.conditions and not passes_on:
                break
        return candidates[::-1]

    def _follow(self, definition: Definition) -> list[Resolved]:
        module, binding, name = definition.module, definition.binding, definition.name
        if alias := binding.alias:
            if binding.kind is ast.Import:
                return self.module(alias.name if alias.asname else name)
            origins = self.module(_imported_module(module, binding))
            if alias.name != STAR:
                return self._descend(origins, [alias.name])
            exporters = [
                origin for origin in origins if isinstance(origin, Module) and _exports(origin, name)
            ]
            return [found for origin in exporters for found in self._lookup(origin, origin.scope, name)]
        definition = self._definitions.setdefault(binding, definition)
        aliased = self.expression(definition.value, definition) if definition.value else []
        if aliased and (isinstance(definition.value, ast.Name) or not any_unknown(aliased)):
            return aliased
        return [definition]

    @contextlib.contextmanager
    def _once(self, step: object) -> Iterator[bool]:
        """Yields False if this step is already in progress, which happens with circular imports or bases."""
        first = step not in self._following
        self._following.add(step)
        try:
            yield first
        finally:
            if first:
                self._following.remove(step)


def any_unknown(candidates: list[Resolved]) -> bool:
    return any(isinstance(candidate, Unknown) for candidate in candidates)


def absolute_module(node: ast.ImportFrom, importer: str, is_package: bool) -> str:
    package = importer.split(".")[: None if is_package else -1]
    parents = package[: max(len(package) - node.level + 1, 0)] if node.level else []
    return ".".join([*parents, *([node.module] if node.module else [])])


def _imported_module(module: Module, binding: Binding) -> str:
    assert binding.origin
    return absolute_module(binding.origin, module.name, module.is_package)


def _exports(module: Module, name: str) -> bool:
    """Tells whether `import *` takes this name from the module."""
    statements = [b.parse() for b in module.scope.latest_first("__all__") if not b.alias]
    parts = [part for statement in statements for part in ast.walk(statement)]
    if any(isinstance(part, ast.Constant) and part.value == name for part in parts):
        return True
    computed = any(isinstance(part, ast.Name) and part.id not in ("__all__", "list", "str") for part in parts)
    computed |= any(isinstance(part, ast.Attribute) and part.attr == "__all__" for part in parts)
    return (computed or not statements) and not name.startswith("_")


def linearise(owner: Ancestor, chains: list[list[Ancestor]]) -> list[Ancestor]:
    """Merges the orders of a class's bases by C3. Where Python would refuse them, it takes the first head."""
    if len(chains) == 1:
        return [owner, *chains[0]]
    merged, chains = [owner], [*chains, [chain[0] for chain in chains]]
    while chains := [chain for chain in chains if chain]:
        heads = (chain[0] for chain in chains if not any(chain[0] in other[1:] for other in chains))
        merged.append(head := next(heads, chains[0][0]))
        chains = [[entry for entry in chain if entry != head] for chain in chains]
    return merged
