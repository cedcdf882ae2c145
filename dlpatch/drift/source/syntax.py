"""Parses source, and hashes the parts of a syntax tree that run. The hash is the same on every Python."""

import ast
import contextlib
import gc
import hashlib
import sys
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

from dlpatch.errors import SourceError

__all__ = [
    "Function",
    "code_hash",
    "code_text",
    "dotted",
    "is_accessor",
    "last_name",
    "parse",
    "reading_trees",
    "statements_in",
]

Function = ast.FunctionDef | ast.AsyncFunctionDef

# Annotations, spelling (the `u` of a string), and fields that only some Pythons have.
_IGNORED_FIELDS = {"annotation", "returns", "type_comment", "type_params", "kind", "ctx", "simple"}
# Each `elif` is one level of a tree, and takes several frames.
_RECURSION_LIMIT = 10_000


@contextlib.contextmanager
def reading_trees() -> Iterator[None]:
    """Surrounds work on syntax trees. Raises SourceError if that runs out of memory or stack.

    It pauses the garbage collector, which would spend half the time searching the trees for cycles.
    """
    was_enabled, limit = gc.isenabled(), sys.getrecursionlimit()
    gc.disable()
    sys.setrecursionlimit(max(limit, _RECURSION_LIMIT))
    try:
        yield
    except (MemoryError, RecursionError) as error:
        cause = "there is too little memory, or " if isinstance(error, MemoryError) else ""
        raise SourceError(f"The source cannot be read, because {cause}it is nested too deeply.") from None
    finally:
        sys.setrecursionlimit(limit)
        if was_enabled:
            gc.enable()


def parse(source: bytes | str) -> ast.Module:
    """Parses a module. Raises SyntaxError for anything that this Python cannot parse."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return ast.parse(source)
        except (ValueError, RecursionError) as error:
            raise SyntaxError(str(error)) from error


def statements_in(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    """Yields the statements of a body at any depth, without those inside its functions and classes."""
    pending = body[::-1]
    while pending:
        yield (statement := pending.pop())
        if not isinstance(statement, Function | ast.ClassDef):
            clauses = [statement, *getattr(statement, "handlers", ()), *getattr(statement, "cases", ())]
            blocks = [getattr(clause, "body", ()) for clause in clauses]
            for block in reversed(
                [*blocks, getattr(statement, "orelse", ()), getattr(statement, "finalbody", ())]
            ):
                pending += reversed(block)


def dotted(node: ast.AST | None) -> list[str]:
    """Returns the parts of `a.b.c`, or an empty list for any other expression."""
    if isinstance(node, ast.Name):
        return [node.id]
    if isinstance(node, ast.Attribute) and (head := dotted(node.value)):
        return [*head, node.attr]
    return []


def last_name(node: ast.AST | None) -> str:
    """Returns `c` for `a.b.c`, `a.b.c(...)` and `a.b.c[...]`."""
    if isinstance(node, ast.Call):
        return last_name(node.func)
    if isinstance(node, ast.Subscript):
        return last_name(node.value)
    return "".join(dotted(node)[-1:])


def is_accessor(node: Function | ast.ClassDef) -> bool:
    """Tells whether a definition is a property's setter or deleter."""
    return any(dotted(decorator)[:-1] == [node.name] for decorator in node.decorator_list)


def code_hash(nodes: Iterable[ast.AST]) -> str:
    """Hashes code without its comments, docstrings, formatting, annotations, own name and parameters."""
    tokens: list[str] = []
    for node in nodes:
        _dump(node, tokens, skip=("name", "args") if isinstance(node, Function | ast.ClassDef) else ())
    return hashlib.sha256(" ".join(tokens).encode()).hexdigest()[:12]


def code_text(nodes: Iterable[ast.AST]) -> str:
    """Returns the code that the hash covers as source, for a diff."""
    return "\n".join(ast.unparse(ast.fix_missing_locations(_plain(node))) for node in nodes)


def _fields(node: ast.AST) -> Iterator[tuple[str, Any]]:
    for name in node._fields:
        value = getattr(node, name, None)
        if name in _IGNORED_FIELDS or (value is None and not isinstance(node, ast.Constant)):
            continue
        if name in ("body", "orelse", "finalbody") and isinstance(value, list):
            value = list(_statements(value, in_class=isinstance(node, ast.ClassDef)))
        elif isinstance(node, ast.JoinedStr):
            value = _string_parts(node.values)
        yield name, value


def _statements(body: list[ast.stmt], in_class: bool) -> Iterator[ast.stmt]:
    for node in body:
        if isinstance(node, ast.AnnAssign):
            if node.value:
                yield ast.Assign([node.target], node.value)
            elif in_class:  # declares a field
                yield ast.Expr(node.target)
        elif isinstance(node, ast.Expr):
            if not isinstance(node.value, ast.Constant):
                yield node
        elif not isinstance(node, ast.Pass):
            yield node


def _string_parts(values: list[ast.expr]) -> list[ast.expr]:
    """Joins the adjacent text parts of an f-string, which Python 3.12 splits differently from 3.11."""
    parts: list[ast.expr] = []
    for value in values:
        if not isinstance(value, ast.Constant):
            parts.append(value)
        elif parts and isinstance(previous := parts[-1], ast.Constant):
            parts[-1] = ast.Constant(str(previous.value) + str(value.value))
        elif value.value:
            parts.append(value)
    return parts


def _dump(node: Any, tokens: list[str], skip: tuple[str, ...] = ()) -> None:
    if isinstance(node, ast.AST):
        tokens.append(type(node).__name__)
        for name, value in _fields(node):
            if name not in skip and value != []:
                tokens.append(name)
                _dump(value, tokens)
        tokens.append(")")
    elif isinstance(node, list):
        for item in node:
            _dump(item, tokens)
    else:
        tokens.append(ascii(node))


def _plain(node: Any) -> Any:
    if isinstance(node, list):
        return [_plain(item) for item in node]
    if not isinstance(node, ast.AST):
        return node
    fields = {name: _plain(value) for name, value in _fields(node)}
    if fields.get("body") == []:
        fields["body"] = [ast.Pass()]
    return type(node)(**fields)
