"""Finds what a class of the code takes from the engine's classes that it derives from."""

import ast
from collections.abc import Iterator
from typing import Any

from dlpatch.drift.source import signatures
from dlpatch.drift.source.functions import traits_of_decorators
from dlpatch.drift.source.syntax import Function, dotted, is_accessor, last_name
from dlpatch.drift.usage.frames import Frame
from dlpatch.drift.usage.records import Kind
from dlpatch.drift.usage.resolver import Resolver
from dlpatch.drift.usage.values import ClassValue

__all__ = ["engine_bases", "inherited", "mentions"]

#: A seam, its kind of usage, the frame and the node that use it, and the other fields of the usage.
Found = tuple[str, Kind, Frame, ast.AST, dict[str, Any]]


def engine_bases(cls: Frame, resolver: Resolver) -> list[str]:
    """Returns the engine's classes that a class, or an own class above it, names as its bases."""
    own = (ancestor for ancestor in resolver.ancestors(cls) if isinstance(ancestor, Frame))
    bases = (base for ancestor in own for base in resolver.bases(ancestor))
    return list(dict.fromkeys(filter(None, map(_seam, bases))))


def inherited(cls: Frame, resolver: Resolver) -> Iterator[Found]:
    """Yields the methods and attributes that a class overrides, and the bases that it must complete."""
    if not (bases := engine_bases(cls, resolver)):
        return
    members: dict[str, tuple[Frame, ast.AST]] = {}
    for own in reversed([each for each in resolver.ancestors(cls) if isinstance(each, Frame)]):
        for name, origins in own.origins.items():
            nodes = [o.node for o in origins if not (isinstance(o.node, Function) and is_accessor(o.node))]
            if nodes:
                members[name] = own, nodes[-1]
    read = resolver.reader.read
    for base in bases:
        for name, (own, node) in members.items():
            if (reading := read(seam := f"{base}.{name}")).state != "found":
                continue
            if isinstance(node, Function) and not (reading.only_on_instances and not reading.traits):
                fields = {"signature": signatures.of_function(node), "calls_original": _calls_base(node)}
                yield seam, "overridden", own, node, fields
            else:
                yield seam, "member", own, node, {"sets": "own"}
        if not _is_abstract(cls):
            others = (other for other in bases if other != base)
            given = [
                name
                for other in others
                for name in resolver.reader.names_beside(f"{other}._")
                if "abstract" not in read(f"{other}.{name}").traits
            ]
            yield base, "subclassed", cls, cls.node, {"defines": (*members, *given)}


def mentions(node: ast.AST, names: set[str]) -> bool:
    """Tells whether the code uses one of the names, other than to copy its name or its documentation."""
    pending = [node]
    for part in pending:
        if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Load) and part.id in names:
            return True
        copies = isinstance(part, ast.Call) and last_name(part.func) in (
            "wraps",
            "update_wrapper",
            "signature",
        )
        if not copies and not (isinstance(part, ast.Attribute) and part.attr in ("__name__", "__doc__")):
            pending += ast.iter_child_nodes(part)
    return False


def _seam(base: ClassValue) -> str:
    return "" if isinstance(base.cls, Frame) else base.seam or base.cls.seam


def _calls_base(method: Function) -> bool:
    receiver = [argument.arg for argument in method.args.args[:1]]
    attributes = (
        node for node in ast.walk(method) if isinstance(node, ast.Attribute) and node.attr == method.name
    )
    for node in attributes:
        owner = dotted(node.value)
        if last_name(node.value) == "super" or (owner and owner[:1] != receiver):
            return True
    return False


def _is_abstract(cls: Frame) -> bool:
    return any("abstract" in traits_of_decorators(node) for node in cls.nodes if isinstance(node, Function))
