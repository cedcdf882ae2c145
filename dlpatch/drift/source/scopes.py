"""Finds the statements that bind names in the body of a module or class.

A scope keeps no syntax tree. It notes where each statement is, and parses that one again when it is needed.
"""

import ast
import importlib.util
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from dlpatch.drift.source.syntax import Function, dotted, is_accessor, last_name, parse

__all__ = ["STAR", "Binding", "Scope", "SourceText", "stored_names"]

STAR = "*"


class SourceText:
    """This is the source of one module."""

    def __init__(self, source: bytes) -> None:
        self.source = source

    @cached_property
    def lines(self) -> list[str]:
        return importlib.util.decode_source(self.source).split("\n")


@dataclass(eq=False, slots=True)
class Binding:
    """A binding is one statement that gives a name its value, changes it or deletes it."""

    position: int
    kind: type[ast.stmt]
    text: SourceText
    line: int
    span: tuple[int, int, int, int]  # the first line and column, with any decorators, and the last
    conditions: tuple[ast.expr, ...]  # the tests that it stands under; a `try` or a loop counts as one
    assigns: bool  # it is a plain assignment of the statement's value
    modifies: bool  # it adds to what the name already holds: `X += 1`, `X[k] = v`, `@x.setter`
    alias: ast.alias | None  # which name of an import statement
    origin: ast.ImportFrom | None

    def parse(self) -> ast.stmt:
        """Parses the statement. The line numbers in the result are not those of the module."""
        first, column, last, end_column = self.span
        if self.kind in (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef):
            while first < self.line and not self.text.lines[first - 1].lstrip().startswith("@"):
                first -= 1
            # Taking the indentation away would change strings of several lines.
            source = "\n".join(["if 1:" if column else "", *self.text.lines[first - 1 : last], ""])
            statement = parse(source).body[0]
            return statement.body[0] if isinstance(statement, ast.If) else statement
        lines = [line.encode() for line in self.text.lines[first - 1 : last]]
        lines[-1] = lines[-1][:end_column]
        return parse(b"\n".join(lines)[column:].decode()).body[0]


class Scope:
    """A scope holds the bindings in the body of one module or class.

    `shift` is what must be added to the line numbers in `body` to get those of the text.
    """

    def __init__(self, body: list[ast.stmt], text: SourceText, shift: int = 0) -> None:
        self._text, self._shift = text, shift
        self._bindings: dict[str, list[Binding]] = defaultdict(list)
        self._count = 0
        # Under TYPE_CHECKING a name exists only if a module's `__getattr__` provides it.
        self.is_lazy = _defines_getattr(body)
        self._typing_blocks: list[ast.stmt] = []
        self._scan(body, ())
        #: The names that only annotations can use.
        self.for_types = Scope(self._typing_blocks, text, shift) if self._typing_blocks else None
        del self._typing_blocks

    def latest_first(self, name: str, before: int | None = None) -> list[Binding]:
        """Returns the statements that may bind `name`, including star imports, from last to first."""
        found = [*self._bindings.get(name, ()), *self._bindings.get(STAR, ())]
        found.sort(key=lambda binding: -binding.position)
        return [binding for binding in found if before is None or binding.position < before]

    def in_order(self) -> list[tuple[str, Binding]]:
        pairs = ((name, binding) for name, found in self._bindings.items() for binding in found)
        return sorted(pairs, key=lambda pair: pair[1].position)

    def _bind(self, node: ast.stmt, conditions: tuple[ast.expr, ...]) -> None:
        for name, value, alias, modifies in _bound_by(node):
            self._count += 1
            first = min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))
            last, end_column = node.end_lineno or 0, node.end_col_offset or 0
            self._bindings[name].append(
                Binding(
                    position=self._count,
                    kind=type(node),
                    text=self._text,
                    line=node.lineno + self._shift,
                    span=(first + self._shift, node.col_offset, last + self._shift, end_column),
                    conditions=conditions,
                    assigns=value is not None,
                    modifies=modifies,
                    alias=alias,
                    origin=node if isinstance(node, ast.ImportFrom) else None,
                )
            )

    def _scan(self, body: list[ast.stmt], conditions: tuple[ast.expr, ...]) -> None:
        for node in body:
            self._bind(node, conditions)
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
            if self.is_lazy:
                self._scan(node.body, conditions)
            else:
                self._typing_blocks += node.body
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
                yield from ((name, None, None, False) for name in stored_names(target))
    elif isinstance(node, ast.AugAssign):
        yield ".".join(dotted(node.target)), None, None, True
    elif isinstance(node, ast.Delete):
        yield from ((target.id, None, None, False) for target in node.targets if isinstance(target, ast.Name))
    elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
        *owner, method = dotted(node.value.func) or [""]
        if len(owner) == 1 and method in ("append", "extend", "add", "update", "insert", "remove", "pop"):
            yield owner[0], None, None, True
    elif type(node).__name__ == "TypeAlias":
        yield from ((name, None, None, False) for name in stored_names(node))


def _bound_by_item(
    target: ast.Subscript, value: ast.expr | None
) -> Iterator[tuple[str, ast.expr | None, None, bool]]:
    if last_name(target.value) == "globals" and isinstance(target.slice, ast.Constant):
        yield str(target.slice.value), value, None, False
    else:
        yield ".".join(dotted(target.value)), None, None, True


def stored_names(node: ast.AST) -> list[str]:
    return [
        part.id for part in ast.walk(node) if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Store)
    ]
