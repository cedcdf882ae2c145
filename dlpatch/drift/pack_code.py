"""Reads a pack's own source, to find what it imports from the engine and what it overrides."""

import ast
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from dlpatch.drift.source.files import FolderFiles
from dlpatch.drift.source.names import absolute_module
from dlpatch.drift.source.syntax import Function, dotted, last_name, parse
from dlpatch.errors import LockError

__all__ = ["Name", "PackCode", "Unit", "Use"]

_SHARED_BY_ADAPTERS = "dlpatch.engines.shared"


@dataclass(frozen=True)
class Name:
    """A name is a dotted path, of which the first `depth` parts are known to be a module."""

    parts: tuple[str, ...]
    depth: int

    def __add__(self, more: list[str]) -> "Name":
        return Name((*self.parts, *more), self.depth)

    def within(self, package: str) -> bool:
        return f"{'.'.join(self.parts)}.".startswith(f"{package}.")


@dataclass(frozen=True)
class Use:
    """A use is one place in which the pack's code imports or mentions a name."""

    name: Name
    node: ast.AST | None = None  # the expression, unless this is the import itself
    parent: ast.AST | None = None


@dataclass(eq=False)
class Unit:
    """A unit holds the statements that define one top-level name, and the imports that they can use."""

    module: str
    statements: list[ast.stmt] = field(default_factory=list)
    imports: dict[str, list[Name]] = field(default_factory=dict)

    @cached_property
    def nodes(self) -> list[tuple[ast.AST, ast.AST | None]]:
        """Lists each node with its parent. It leaves out annotations and `TYPE_CHECKING` blocks."""
        found: list[tuple[ast.AST, ast.AST | None]] = [(statement, None) for statement in self.statements]
        for node, _ in found:
            only_for_types = isinstance(node, ast.If) and last_name(node.test) == "TYPE_CHECKING"
            for name in node._fields:
                if name not in ("annotation", "returns", "ctx") and not (only_for_types and name == "body"):
                    value = getattr(node, name, None)
                    children = value if isinstance(value, list) else [value]
                    found += [(child, node) for child in children if isinstance(child, ast.AST)]
        return found

    def resolve(self, node: ast.AST) -> list[Name]:
        """Returns the imported names that a dotted expression may stand for, or else this module's name."""
        head, *rest = dotted(node) or [""]
        own = self.module.split(".")
        return (
            [name + rest for name in self.imports.get(head, [Name((*own, head), len(own))])] if head else []
        )


class PackCode:
    """Reads the modules of a pack's package. For a pack in a single file, it reads the files beside it."""

    def __init__(self, module: str, file: str, engine: str) -> None:
        self._module, self._file, self._engine = module, Path(file).absolute(), engine
        self._package = module if self._file.stem == "__init__" else module.rpartition(".")[0]
        self._root = self._file.parents[len(self._package.split(".")) if self._package else 0]
        self.files = FolderFiles([self._root])
        self._units: dict[str, dict[str, Unit]] = {}

    def entry_modules(self) -> list[str]:
        """Returns the modules that belong to the pack even if nothing imports them.

        For a `pack.py` or `__init__.py` that is the whole folder, because engines load some modules by name.
        """
        if not self._package or self._file.stem not in ("pack", "__init__"):
            return [self._module]
        paths = sorted(self.files.python_files(self._package.replace(".", "/")))
        modules = [path.removesuffix(".py").removesuffix("/__init__").replace("/", ".") for path in paths]
        return [
            m for m in modules if not any(part.startswith(("test", "conftest")) for part in self._below(m))
        ]

    def locate(self, name: Name) -> tuple[str, str] | None:
        """Returns the pack's module that holds a name and the top-level name in it, or None."""
        for length in range(len(name.parts), 0, -1):
            if self.units(module := ".".join(name.parts[:length])):
                return module, "".join(name.parts[length : length + 1])
        return None

    def units(self, module: str) -> dict[str, Unit]:
        """Returns a module's units by name, or none if it is not the pack's. Raises LockError."""
        if module not in self._units:
            self._units[module] = self._read(module) if self._is_own(module) else {}
        return self._units[module]

    def uses(self, unit: Unit) -> Iterator[Use]:
        for node, parent in unit.nodes:
            if isinstance(node, ast.Import | ast.ImportFrom):
                yield from (Use(name) for _, _, name in self._imports(node, unit.module))
            elif isinstance(node, ast.Constant) and isinstance(node.value, str):
                parts = node.value.replace(":", ".").split(".")
                names_module = len(parts) > 1 and all(part.isidentifier() for part in parts)
                if names_module and self.locate(name := Name(tuple(parts), 1)):
                    yield Use(name)
            elif isinstance(node, ast.Name | ast.Attribute) and not isinstance(parent, ast.Attribute):
                yield from (Use(name, node, parent) for name in unit.resolve(node))

    def _below(self, module: str) -> list[str]:
        return module.removeprefix(self._package).split(".")

    def _is_own(self, module: str) -> bool:
        name = Name(tuple(module.split(".")), 1)
        if module == self._module or name.within(self._engine):
            return module == self._module
        if self._module.startswith("dlpatch."):
            return name.within(self._package) or name.within(_SHARED_BY_ADAPTERS)
        if self._package:
            return name.within(self._package.partition(".")[0])
        installed = self._root.name in ("site-packages", "dist-packages")
        return not installed and name.parts[0] not in ("dlpatch", *sys.stdlib_module_names)

    def _source(self, module: str) -> tuple[bytes, bool] | None:
        """Returns a module's source and whether it is a package, or None if there is no such module."""
        if module == self._module:
            own_path = self._file.relative_to(self._root).as_posix()
            return self.files.read(own_path) or b"", module == self._package
        stem = module.replace(".", "/")
        for path in (f"{stem}/__init__.py", f"{stem}.py"):
            if (source := self.files.read(path)) is not None:
                return source, path != f"{stem}.py"
        return None

    def _read(self, module: str) -> dict[str, Unit]:
        if not (found := self._source(module)):
            return {}
        try:
            body = parse(found[0]).body
        except SyntaxError as error:
            raise LockError(f"Cannot parse {module}, which is part of the pack: {error}.") from error
        units = {"": Unit(module)}
        shared: dict[str, list[Name]] = defaultdict(list)
        for statement in _split_imports(body):
            if isinstance(statement, Function | ast.ClassDef):
                key = statement.name
            else:
                key = _bound_name(statement)
                for bound, name, _ in self._imports_in(Unit(module, [statement])):
                    shared[bound].append(name)
            units.setdefault(key, Unit(module)).statements.append(statement)
        for unit in units.values():
            local: dict[str, list[Name]] = defaultdict(list)
            for bound, name, _ in self._imports_in(unit):
                local[bound].append(name)
            unit.imports = {**shared, **local}
        return units

    def _imports_in(self, unit: Unit) -> Iterator[tuple[str, Name, Name]]:
        for node, _ in unit.nodes:
            if isinstance(node, ast.Import | ast.ImportFrom):
                yield from self._imports(node, unit.module)

    def _imports(self, node: ast.Import | ast.ImportFrom, module: str) -> Iterator[tuple[str, Name, Name]]:
        """Yields for each import the name that it binds, what that name stands for, and what must exist."""
        for alias in node.names:
            if isinstance(node, ast.Import):
                parts = tuple(alias.name.split("."))
                whole = Name(parts, len(parts))
                yield alias.asname or parts[0], whole if alias.asname else Name(parts[:1], 1), whole
            else:
                is_package = bool(node.level and (self._source(module) or (b"", False))[1])
                parts = tuple(absolute_module(node, module, is_package).split("."))
                name = Name(parts if alias.name == "*" else (*parts, alias.name), len(parts))
                yield alias.asname or alias.name, name, name


def _split_imports(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    for node in body:
        if isinstance(node, ast.ImportFrom):
            yield from (ast.ImportFrom(node.module, [alias], node.level) for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (ast.Import([alias]) for alias in node.names)
        else:
            yield node


def _bound_name(node: ast.stmt) -> str:
    if isinstance(node, ast.Import | ast.ImportFrom):
        return node.names[0].asname or node.names[0].name.partition(".")[0]
    if isinstance(node, ast.Assign | ast.AnnAssign):
        return "".join(dotted(node.targets[0] if isinstance(node, ast.Assign) else node.target)[:1])
    return ""
