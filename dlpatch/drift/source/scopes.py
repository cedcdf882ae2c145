"""Finds the statements that bind names in the body of a module or class."""

import ast
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from dlpatch.drift.source.syntax import Function, dotted, is_accessor, last_name

__all__ = ["STAR", "Binding", "Scope"]

STAR = "*"


@dataclass(frozen=True, eq=False)
class Binding:
    """A binding is one statement that gives a name its value, changes it or deletes it."""

    position: int
    statement: ast.stmt
    conditions: tuple[ast.expr, ...]  # the tests that it stands under; a `try` or a loop counts as one
    value: ast.expr | None = None  # what a plain assignment gives it
    alias: ast.alias | None = None  # which name of an import statement
    modifies: bool = False  # adds to what the name already holds: `X += 1`, `X[k] = v`, `@x.setter`


class Scope:
    """A scope holds the bindings in the body of one module or class."""

    def __init__(self, body: list[ast.stmt]) -> None:
        self._bindings: dict[str, list[Binding]] = defaultdict(list)
        self._count = 0
        # Under TYPE_CHECKING a name exists only if a module's `__getattr__` provides it.
        self.is_lazy = _defines_getattr(body)
        self._scan(body, ())

    def latest_first(self, name: str, before: int | None = None) -> list[Binding]:
        """Returns the statements that may bind `name`, including star imports, from last to first."""
        found = [*self._bindings.get(name, ()), *self._bindings.get(STAR, ())]
        found.sort(key=lambda binding: -binding.position)
        return [binding for binding in found if before is None or binding.position < before]

    def in_order(self) -> list[tuple[str, Binding]]:
        pairs = ((name, binding) for name, found in self._bindings.items() for binding in found)
        return sorted(pairs, key=lambda pair: pair[1].position)

    def _scan(self, body: list[ast.stmt], conditions: tuple[ast.expr, ...]) -> None:
        for node in body:
            for name, value, alias, modifies in _bound_by(node):
                self._count += 1
                self._bindings[name].append(Binding(self._count, node, conditions, value, alias, modifies))
            if isinstance(node, ast.If):
                self._scan_if(node, conditions)
            elif isinstance(node, ast.With):
                self._scan(node.body, conditions)
            elif not isinstance(node, Function | ast.ClassDef):
                clauses = [*getattr(node, "handlers", ()), *getattr(node, "cases", ())]
                blocks = [getattr(part, "body", []) for part in (node, *clauses)]
                for block in (*blocks, getattr(node, "orelse", [])):
                    if block:
                        self._scan(block, (*conditions, ast.Constant("maybe")))
                self._scan(getattr(node, "finalbody", []), conditions)

    def _scan_if(self, node: ast.If, conditions: tuple[ast.expr, ...]) -> None:
        if last_name(node.test) == "TYPE_CHECKING":
            self._scan(node.body if self.is_lazy else [], conditions)
            self._scan(node.orelse, conditions)
        elif isinstance(node.test, ast.Compare) and ast.unparse(node.test) == "__name__ == '__main__'":
            self._scan(node.orelse, conditions)
        else:
            self._scan(node.body, (*conditions, node.test))
            self._scan(node.orelse, (*conditions, ast.UnaryOp(ast.Not(), node.test)))


def _defines_getattr(body: list[ast.stmt]) -> bool:
    return any(
        _defines_getattr([*node.body, *node.orelse])
        if isinstance(node, ast.If | ast.Try)
        else any(name == "__getattr__" for name, *_ in _bound_by(node))
        for node in body
    )


def _bound_by(node: ast.stmt) -> Iterator[tuple[str, ast.expr | None, ast.alias | None, bool]]:
    if isinstance(node, Function | ast.ClassDef):
        yield node.name, None, None, is_accessor(node)
    elif isinstance(node, ast.Import | ast.ImportFrom):
        for alias in node.names:
            yield alias.asname or alias.name.partition(".")[0], None, alias, False
    elif isinstance(node, ast.Assign | ast.AnnAssign):
        for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
            if isinstance(target, ast.Subscript):
                yield from _bound_by_item(target, node.value)
            elif parts := dotted(target):
                yield ".".join(parts), node.value, None, False
            else:
                yield from ((name, None, None, False) for name in _stored(target))
    elif isinstance(node, ast.AugAssign):
        yield ".".join(dotted(node.target)), None, None, True
    elif isinstance(node, ast.Delete):
        yield from ((target.id, None, None, False) for target in node.targets if isinstance(target, ast.Name))
    elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
        *owner, method = dotted(node.value.func) or [""]
        if len(owner) == 1 and method in ("append", "extend", "add", "update", "insert", "remove", "pop"):
            yield owner[0], None, None, True
    elif type(node).__name__ == "TypeAlias":
        yield from ((name, None, None, False) for name in _stored(node))


def _bound_by_item(
    target: ast.Subscript, value: ast.expr | None
) -> Iterator[tuple[str, ast.expr | None, None, bool]]:
    if last_name(target.value) == "globals" and isinstance(target.slice, ast.Constant):
        yield str(target.slice.value), value, None, False
    else:
        yield ".".join(dotted(target.value)), None, None, True


def _stored(node: ast.AST) -> list[str]:
    return [
        part.id for part in ast.walk(node) if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Store)
    ]
