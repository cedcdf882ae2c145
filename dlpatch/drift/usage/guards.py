"""Tells whether code is prepared for the absence of a name that it uses."""

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from dlpatch.drift.source.syntax import last_name
from dlpatch.drift.usage.frames import Frame, children
from dlpatch.drift.usage.records import Guard

__all__ = ["Context", "in_block", "in_context", "module_context"]

_CATCH_IMPORTS = {"ImportError", "ModuleNotFoundError", "Exception", "BaseException", ""}
_VERSION_WORD = re.compile(r"(?i)version|(^|_)v?\d+_\d+")


@dataclass(frozen=True)
class Context:
    """A context holds what the statements around a node say about it."""

    catches_imports: bool = False
    catches_attributes: bool = False
    #: The names that a `hasattr` around it has asked for, or the expressions that gave them.
    probed: frozenset[str] = frozenset()
    tests_version: bool = False
    #: The module's variables that hold the result of a test of a version.
    version_flags: frozenset[str] = frozenset()
    for_types: bool = False
    is_conditional: bool = False
    #: In a handler of ImportError: the statements whose failure leads to it.
    attempt: tuple[ast.stmt, ...] = ()

    def guard(self, attribute: str | None = None) -> Guard:
        """Returns the guard of an attribute, or else of an import."""
        if self.for_types:
            return "types"
        if (self.catches_attributes or attribute in self.probed) if attribute else self.catches_imports:
            return "fallback"
        return "version" if self.tests_version else ""

    def of_function(self) -> "Context":
        """Returns the context of a function that is defined here, and runs later."""
        return replace(
            self, catches_imports=False, catches_attributes=False, is_conditional=False, attempt=()
        )


def module_context(module: Frame) -> Context:
    origins = ((name, origin) for name, origins in module.origins.items() for origin in origins)
    flags = (name for name, origin in origins if origin.how == "assigned" and _mentions_version(origin.node))
    return Context(version_flags=frozenset(flags))


def _mentions_version(node: ast.AST, flags: frozenset[str] = frozenset()) -> bool:
    names = (getattr(part, "id", None) or getattr(part, "attr", "") for part in ast.walk(node))
    return any(name in flags or _VERSION_WORD.search(name) for name in names)


def in_context(node: ast.AST, context: Context) -> Iterator[tuple[ast.AST, Context]]:
    """Yields each node directly below one, with its context.

    Annotations are left out, since they do not run.
    """
    if isinstance(node, ast.If | ast.IfExp | ast.While):
        yield node.test, context
        inside = _after_test(node.test, context)
        body = replace(inside, for_types=True) if last_name(node.test) == "TYPE_CHECKING" else inside
        yield from in_block(node.body, body)
        yield from in_block(node.orelse, inside)
    elif isinstance(node, ast.BoolOp):
        for value in node.values:
            yield value, context
            context = _after_test(value, context)
    elif isinstance(node, ast.Try):
        handlers = [handler for handler in node.handlers if not isinstance(handler.body[-1], ast.Raise)]
        inside = _catching([name for handler in handlers for name in _caught(handler.type)], context)
        yield from in_block([*node.body, *node.orelse], inside)
        for handler in node.handlers:
            yield handler, replace(context, is_conditional=True, attempt=tuple(node.body))
        yield from in_block(node.finalbody, context)
    elif isinstance(node, ast.With):
        calls = [item.context_expr for item in node.items if last_name(item.context_expr) == "suppress"]
        caught = [last_name(argument) for call in calls for argument in getattr(call, "args", ())]
        yield from ((item, context) for item in node.items)
        yield from in_block(node.body, _catching(caught, context) if caught else context)
    else:
        inside = replace(context, is_conditional=True) if isinstance(node, ast.For | ast.Match) else context
        annotation = getattr(node, "annotation", None)
        yield from ((child, inside) for child in children(node) if child is not annotation)


def in_block(block: list[ast.stmt] | ast.expr, context: Context) -> Iterator[tuple[ast.AST, Context]]:
    """Yields each statement with its context. A test that leaves the block also guards what follows it."""
    for statement in block if isinstance(block, list) else [block]:
        yield statement, context
        if isinstance(statement, ast.If) and isinstance(statement.body[-1], ast.Return | ast.Continue):
            context = _after_test(statement.test, context)


def _after_test(test: ast.expr, context: Context) -> Context:
    parts = list(ast.walk(test))
    calls = [
        part for part in parts if isinstance(part, ast.Call) and last_name(part) in ("hasattr", "getattr")
    ]
    probed = {ast.unparse(name).strip("'") for call in calls for name in call.args[1:2]}
    return replace(
        context,
        probed=context.probed | probed,
        tests_version=context.tests_version or _mentions_version(test, context.version_flags),
        is_conditional=True,
    )


def _caught(node: ast.expr | None) -> list[str]:
    return [last_name(part) for part in (node.elts if isinstance(node, ast.Tuple) else [node])]


def _catching(caught: list[str], context: Context) -> Context:
    return replace(
        context,
        catches_imports=context.catches_imports or not _CATCH_IMPORTS.isdisjoint(caught),
        catches_attributes=context.catches_attributes or "AttributeError" in caught,
        is_conditional=context.is_conditional or bool(caught),
    )
