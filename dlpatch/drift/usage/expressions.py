"""Works out the values of expressions that are made of others, given a way to resolve their parts."""

import ast
import itertools
from typing import Protocol

from dlpatch.drift.usage import library
from dlpatch.drift.usage.frames import Frame
from dlpatch.drift.usage.values import (
    ClassValue,
    Collection,
    Hint,
    Outside,
    Row,
    Super,
    Text,
    Values,
    take,
    texts,
    union,
)

__all__ = ["Names", "call_outside", "combined", "subscript"]


class Names(Protocol):
    """This is the part of the resolver that these rules need."""

    def infer(self, node: ast.AST | None, frame: Frame) -> Values: ...

    def annotation(self, node: ast.AST | None, frame: Frame) -> Values: ...

    def attribute(self, owners: Values, name: str) -> Values: ...

    def imported(self, module: str, name: str = "") -> Values: ...


def call_outside(names: Names, name: str, arguments: list[ast.expr], frame: Frame) -> Values:
    if name == "builtins.super":
        return tuple(Super(owner) for each in frame.enclosing() if (owner := each.owner))[:1]
    if name == "typing.cast" and len(arguments) == 2:
        return names.annotation(arguments[0], frame) or names.infer(arguments[1], frame)
    if not name.startswith(library.MODULES):
        return ()
    values = [names.infer(argument, frame) for argument in arguments]
    if name == "importlib.import_module" and values:
        return union(names.imported(text) for text in texts(values[0]))
    if name == "builtins.getattr" and len(values) > 1:
        return union(names.attribute(values[0], text) for text in texts(values[1]))
    return library.call_function(name, values)


def subscript(names: Names, node: ast.Subscript, frame: Frame) -> Values:
    groups: list[Values] = []
    parts = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
    for owner in names.infer(node.value, frame):
        if isinstance(owner, ClassValue) or isinstance(node.slice, ast.Slice):
            groups.append((owner,))
        elif isinstance(owner, Collection):
            groups.append(owner.items)
        elif isinstance(owner, Row):
            index = getattr(node.slice, "value", None)
            groups.append(take((owner,), index) if isinstance(index, int) else take((owner,)))
        elif owner == Outside("sys.modules"):
            groups += (names.imported(text) for text in texts(names.infer(node.slice, frame)))
        elif isinstance(owner, Outside):
            is_variadic = any(getattr(part, "value", None) is ... for part in parts)
            described = [names.annotation(part, frame) for part in parts]
            if hint := library.subscript_annotation(owner.name, described, is_variadic):
                groups.append((hint,))
    return union(groups)


def combined(names: Names, node: ast.AST | None, frame: Frame) -> Values:
    """Returns the values of an expression that chooses between others or holds them."""

    def of(*parts: ast.expr | None) -> Values:
        return union(names.infer(part, frame) for part in parts)

    if isinstance(node, ast.IfExp):
        return of(node.body, node.orelse)
    if isinstance(node, ast.BoolOp):
        return of(*node.values)
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.BitOr):
        return (Hint(union(names.annotation(part, frame) for part in (node.left, node.right))),)
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add):
        return tuple(value for value in of(node.left, node.right) if isinstance(value, Collection))
    if isinstance(node, ast.JoinedStr):
        pieces = [
            texts(of(getattr(part, "value", None) if isinstance(part, ast.FormattedValue) else part))
            for part in node.values
        ]
        return tuple(Text("".join(row)) for row in itertools.islice(itertools.product(*pieces), 64))
    if isinstance(node, ast.Tuple) and not any(isinstance(part, ast.Starred) for part in node.elts):
        return (Row(tuple(of(part) for part in node.elts)),)
    if isinstance(node, ast.List | ast.Set | ast.Tuple):
        groups = (take(of(part.value)) if isinstance(part, ast.Starred) else of(part) for part in node.elts)
        return (Collection(union(groups)),)
    if isinstance(node, ast.ListComp | ast.SetComp | ast.GeneratorExp):
        return (Collection(of(node.elt)),)
    if isinstance(node, ast.Dict):
        return (Collection(of(*node.values), of(*node.keys)),)
    if isinstance(node, ast.DictComp):
        return (Collection(of(node.value), of(node.key)),)
    return ()
