"""Finds the statements that give each name of a module, class or function its value."""

import ast
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from dlpatch.drift.source.definitions import Definition, Module
from dlpatch.drift.source.names import absolute_module
from dlpatch.drift.source.syntax import Function, dotted, last_name

__all__ = ["ITEM", "Frame", "Origin", "Scoped", "children"]

Scoped = ast.Module | ast.ClassDef | Function | ast.Lambda

#: As a step, this takes one item of what is iterated over. A number takes that part of a tuple.
ITEM = -1


@dataclass(frozen=True)
class Origin:
    """An origin is one place from which a name may get its value."""

    how: Literal["imported", "defined", "annotated", "assigned", "parameter"]
    node: ast.AST
    steps: tuple[int, ...] = ()
    #: For an import: the module, and the name in it.
    module: str = ""
    name: str = ""


@dataclass(eq=False)
class Frame:
    """A frame is the body of one module, class or function. The order of its statements does not count."""

    node: Scoped
    module: str
    is_package: bool = False
    parent: "Frame | None" = None
    #: For a method of the engine: its class, whose module holds the other names.
    engine_class: Definition | None = None
    _inner: dict[ast.AST, "Frame"] = field(default_factory=dict)

    @property
    def engine_module(self) -> Module | None:
        return self.engine_class.module if self.engine_class else None

    @property
    def owner(self) -> "Frame | Definition | None":
        """Returns the class of which this function is a method."""
        if self.parent and isinstance(self.parent.node, ast.ClassDef):
            return self.parent
        return None if self.parent else self.engine_class

    @property
    def first_line(self) -> int:
        """Returns the line that Python gives the function's code."""
        decorators = getattr(self.node, "decorator_list", ())
        return min(getattr(part, "lineno", 1) for part in (self.node, *decorators))

    @cached_property
    def parameters(self) -> list[ast.arg]:
        """Returns the positional parameters."""
        if isinstance(self.node, Function | ast.Lambda):
            return [*self.node.args.posonlyargs, *self.node.args.args]
        return []

    @cached_property
    def nodes(self) -> list[ast.AST]:
        """Lists the nodes of the body, without those inside its functions and classes."""
        body = self.node.body
        found: list[ast.AST] = list(body) if isinstance(body, list) else [body]
        for node in found:
            if not isinstance(node, Scoped):
                found += children(node)
        return found

    @cached_property
    def origins(self) -> dict[str, list[Origin]]:
        """Maps each name that the body binds, and each dotted one that it assigns to, to its origins."""
        found = defaultdict(list)
        if isinstance(self.node, Function | ast.Lambda):
            arguments = self.node.args
            for argument in (*self.parameters, *arguments.kwonlyargs, arguments.vararg, arguments.kwarg):
                if argument:
                    found[argument.arg].append(Origin("parameter", argument))
        for node in self.nodes:
            if isinstance(
                node, ast.stmt | ast.comprehension | ast.NamedExpr | ast.withitem | ast.excepthandler
            ):
                for name, origin in self._bound_by(node):
                    found[name].append(origin)
        for node in self.nodes:
            for name in node.names if isinstance(node, ast.Global | ast.Nonlocal) else ():
                if all(origin.how == "assigned" for origin in found.get(name, ())):
                    found.pop(name, None)
        return dict(found)

    @cached_property
    def tested_types(self) -> dict[str, list[ast.expr]]:
        """Maps each dotted name to the classes that the body tests it for."""
        found: dict[str, list[ast.expr]] = defaultdict(list)
        for node in self.nodes:
            if isinstance(node, ast.Call) and last_name(node) == "isinstance" and len(node.args) == 2:
                classes = node.args[1].elts if isinstance(node.args[1], ast.Tuple) else [node.args[1]]
                found[".".join(dotted(node.args[0]))] += classes
            elif isinstance(node, ast.Match):
                patterns = (case.pattern for case in node.cases)
                found[".".join(dotted(node.subject))] += (
                    p.cls for p in patterns if isinstance(p, ast.MatchClass)
                )
        found.pop("", None)
        return dict(found)

    @cached_property
    def attributes(self) -> dict[str, list[tuple[Origin, "Frame"]]]:
        """Maps each name that a class defines, or that its methods set on `self`, to its origins."""
        found = {name: [(origin, self) for origin in origins] for name, origins in self.origins.items()}
        for method in filter(lambda method: method.parameters, self.methods()):
            for path, origins in method.origins.items():
                receiver, _, name = path.partition(".")
                if name and receiver == method.parameters[0].arg:
                    found.setdefault(name, []).extend((origin, method) for origin in origins)
        return found

    def inner(self, node: Scoped) -> "Frame":
        """Returns the frame of a function or class that the body defines."""
        if node not in self._inner:
            self._inner[node] = Frame(node, self.module, self.is_package, self, self.engine_class)
        return self._inner[node]

    def methods(self) -> list["Frame"]:
        return [self.inner(node) for node in self.nodes if isinstance(node, Function)]

    def enclosing(self) -> Iterator["Frame"]:
        """Yields the frames whose names the body can use, the nearest first."""
        yield (frame := self)
        while frame.parent:
            if not isinstance((frame := frame.parent).node, ast.ClassDef):
                yield frame

    def imports(self, node: ast.Import | ast.ImportFrom) -> Iterator[tuple[str, Origin]]:
        """Yields each name that an import binds, with its origin."""
        for alias in node.names:
            if isinstance(node, ast.ImportFrom):
                module = absolute_module(node, self.module, self.is_package)
                yield alias.asname or alias.name, Origin("imported", alias, module=module, name=alias.name)
            else:
                top = alias.name.partition(".")[0]
                yield (
                    alias.asname or top,
                    Origin("imported", alias, module=alias.name if alias.asname else top),
                )

    def _bound_by(self, node: ast.AST) -> Iterator[tuple[str, Origin]]:
        if isinstance(node, ast.Assign):
            for target in node.targets:
                yield from _unpacked(target, node.value, ())
        elif isinstance(node, Function | ast.ClassDef):
            yield node.name, Origin("defined", node)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            yield from self.imports(node)
        elif isinstance(node, ast.AnnAssign):
            yield ".".join(dotted(node.target)), Origin("annotated", node.annotation)
            yield from _unpacked(node.target, node.value, ()) if node.value else ()
        elif isinstance(node, ast.NamedExpr):
            yield from _unpacked(node.target, node.value, ())
        elif isinstance(node, ast.For | ast.AsyncFor | ast.comprehension):
            yield from _unpacked(node.target, node.iter, (ITEM,))
        elif isinstance(node, ast.withitem) and node.optional_vars:
            yield from _unpacked(node.optional_vars, node.context_expr, ())
        elif isinstance(node, ast.ExceptHandler) and node.name and node.type:
            yield node.name, Origin("annotated", node.type)


def children(node: ast.AST) -> list[ast.AST]:
    """Returns the nodes directly below one.

    It is `ast.iter_child_nodes`, which is too slow for large plugins.
    """
    found: list[ast.AST] = []
    for name in node._fields:
        value = getattr(node, name, None)
        if isinstance(value, list):
            found += [item for item in value if isinstance(item, ast.AST)]
        elif isinstance(value, ast.AST) and name != "ctx":
            found.append(value)
    return found


def _unpacked(target: ast.expr, value: ast.expr, steps: tuple[int, ...]) -> Iterator[tuple[str, Origin]]:
    if isinstance(target, ast.Tuple | ast.List):
        for position, part in enumerate(target.elts):
            if isinstance(part, ast.Starred):
                break
            yield from _unpacked(part, value, (*steps, position))
    elif parts := dotted(target):
        yield ".".join(parts), Origin("assigned", value, steps)
