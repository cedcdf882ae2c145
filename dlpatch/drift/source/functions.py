"""Reads the traits of a function that its signature does not show."""

import ast
from collections.abc import Iterator
from typing import Literal

from dlpatch.drift.source.definitions import Definition
from dlpatch.drift.source.names import Names
from dlpatch.drift.source.syntax import Function, last_name

__all__ = ["Trait", "enforces_abstract_methods", "is_generator", "traits", "traits_of_decorators"]

#: A hook does nothing, or only raises NotImplementedError. A disguised function has a decorator that may
#: give it another signature.
Trait = Literal["abstract", "class", "disguised", "generator", "hook", "property", "static"]

_TRAITS: dict[str, Trait] = {
    "abstractmethod": "abstract",
    "classmethod": "class",
    "staticmethod": "static",
    "property": "property",
    "cached_property": "property",
}
# These keep the signature of what they decorate.
_TRANSPARENT = {
    *("cache", "lru_cache", "wraps", "contextmanager", "asynccontextmanager", "final", "override"),
    *("deprecated", "no_grad", "inference_mode", "compile", "disable", "record_function"),
}


def traits(names: Names, definition: Definition) -> Iterator[Trait]:
    """Yields the traits of a function. Other definitions have none."""
    if not isinstance(definition.node, Function):
        return
    function = definition.whole()
    assert isinstance(function, Function)
    yield from traits_of_decorators(function)
    if is_generator(function):
        yield "generator"
    if all(map(_does_nothing, function.body)):
        yield "hook"
    for decorator in function.decorator_list:
        is_known = last_name(decorator) in _TRAITS or last_name(decorator) in _TRANSPARENT
        if not is_known and not _uses_wraps(names, decorator, definition):
            yield "disguised"


def traits_of_decorators(function: Function) -> list[Trait]:
    return [_TRAITS[name] for name in map(last_name, function.decorator_list) if name in _TRAITS]


def is_generator(function: Function) -> bool:
    pending: list[ast.AST] = list(function.body)
    for node in pending:
        if isinstance(node, ast.Yield | ast.YieldFrom):
            return True
        if not isinstance(node, Function | ast.Lambda):
            pending += ast.iter_child_nodes(node)
    return False


def enforces_abstract_methods(cls: Definition) -> bool:
    assert isinstance(cls.node, ast.ClassDef)
    named = [*cls.node.bases, *(keyword.value for keyword in cls.node.keywords)]
    return any(last_name(each) in ("ABC", "ABCMeta", "Protocol") for each in named)


def _does_nothing(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.Raise):
        return last_name(statement.exc) == "NotImplementedError"
    if isinstance(statement, ast.Return):
        return statement.value is None or ast.unparse(statement.value) in ("None", "NotImplemented")
    return isinstance(statement, ast.Pass) or (
        isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
    )


def _uses_wraps(names: Names, decorator: ast.expr, at: Definition) -> bool:
    found = names.expression(decorator.func if isinstance(decorator, ast.Call) else decorator, at)
    nodes = (node for each in found if isinstance(each, Definition) for node in ast.walk(each.whole()))
    return any(last_name(node) in ("wraps", "update_wrapper") for node in nodes)
