"""Recognises the ways in which plugins put their own code in the place of an engine's."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass

from dlpatch.drift.source.definitions import Definition
from dlpatch.drift.source.syntax import last_name
from dlpatch.drift.usage.frames import Frame
from dlpatch.drift.usage.resolver import Resolver
from dlpatch.drift.usage.values import ClassValue, ModuleValue, Outside, Text, Values, texts

__all__ = ["MonkeyPatch", "monkey_patches"]

# These take an object or a dotted path, perhaps a name, and the new value.
_SETTERS = ("builtins.setattr", "mock.patch", "mock.patch.object")
_WRAPT = (
    *("wrap_function_wrapper", "patch_function_wrapper", "transient_function_wrapper"),
    *("wrap_object", "wrap_object_attribute", "apply_patch"),
)


@dataclass(frozen=True)
class MonkeyPatch:
    seam: str
    #: What takes its place. Nothing, for a wrapper or a mock, which fit every signature.
    value: ast.expr | None


def monkey_patches(node: ast.AST, frame: Frame, resolver: Resolver) -> Iterator[MonkeyPatch]:
    """Yields the patches that an assignment or a call makes."""
    if isinstance(node, ast.Assign):
        for target in node.targets:
            if isinstance(target, ast.Attribute):
                seams = _seams(resolver.infer(target.value, frame), [target.attr], resolver)
                yield from (MonkeyPatch(seam, node.value) for seam in seams)
    elif isinstance(node, ast.Call) and node.args and (style := _style(node, frame, resolver)):
        owners = resolver.infer(node.args[0], frame)
        has_name = len(node.args) > 1 and (
            style == "wrapt" or not texts(owners) or last_name(node) == "object"
        )
        names = texts(resolver.infer(node.args[1], frame)) if has_name else [""]
        given = [*node.args[1 + has_name :], *(k.value for k in node.keywords if k.arg in ("new", "value"))]
        if not any(keyword.arg in ("create", "raising") for keyword in node.keywords):
            value = given[0] if given and style != "wrapt" else None
            yield from (MonkeyPatch(seam, value) for seam in _seams(owners, names, resolver))


def _style(call: ast.Call, frame: Frame, resolver: Resolver) -> str | None:
    names = [value.name for value in resolver.infer(call.func, frame) if isinstance(value, Outside)]
    if any(name.startswith("wrapt.") and name.endswith(_WRAPT) for name in names):
        return "wrapt"
    # pytest's fixtures are known only by their names.
    is_fixture = last_name(call) in ("setattr", "patch", "object") and not names
    is_fixture = is_fixture and ast.unparse(call.func).startswith(("monkeypatch.", "mocker."))
    return "setter" if is_fixture or any(name.endswith(_SETTERS) for name in names) else None


def _seams(owners: Values, names: list[str], resolver: Resolver) -> Iterator[str]:
    for owner in owners:
        for name in names:
            if isinstance(owner, ModuleValue) and resolver.is_engine(owner.name) and name:
                yield f"{owner.name}:{name}"
            elif isinstance(owner, ClassValue) and isinstance(owner.cls, Definition) and name:
                yield f"{owner.seam or owner.cls.seam}.{name}"
            elif isinstance(owner, Text) and resolver.is_engine(owner.value):
                yield resolver.seam_of(f"{owner.value}.{name}".rstrip("."))
