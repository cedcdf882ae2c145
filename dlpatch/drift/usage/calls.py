"""Describes the arguments of a call, from its syntax."""

import ast
from typing import Literal

from dlpatch.drift.source.syntax import Function, dotted
from dlpatch.drift.usage.frames import Frame
from dlpatch.drift.usage.records import Call

__all__ = ["describe_call", "forwards_arguments", "picked_argument"]

_LONGEST_TEXT = 80


def describe_call(
    node: ast.Call, frame: Frame, is_bound: bool, result: Literal["used", "awaited", "passed on"]
) -> Call:
    stars = [index for index, argument in enumerate(node.args) if isinstance(argument, ast.Starred)]
    keywords = [keyword.arg for keyword in node.keywords if keyword.arg]
    unpacked = [getattr(node.args[index], "value", None) for index in stars]
    for value in (keyword.value for keyword in node.keywords if not keyword.arg):
        if (keys := _keys(value, frame)) is None:
            unpacked.append(value)
        else:
            keywords += keys
    own = _star_parameters(frame)
    text = ast.unparse(node)
    return Call(
        text if len(text) <= _LONGEST_TEXT else f"{ast.unparse(node.func)[-_LONGEST_TEXT:]}(...)",
        positional=is_bound + (stars[0] if stars else len(node.args)),
        keywords=tuple(dict.fromkeys(keywords)),
        forwards=any(".".join(dotted(value)) in own for value in unpacked),
        is_opaque=any(".".join(dotted(value)) not in own for value in unpacked),
        result=result,
    )


def forwards_arguments(node: ast.AST, frame: Frame) -> bool:
    """Tells whether a call passes on the `*args` or `**kwargs` that its own function got."""
    parts = [*getattr(node, "args", ()), *getattr(node, "keywords", ())] if isinstance(node, ast.Call) else []
    return any(".".join(dotted(getattr(part, "value", part))) in _star_parameters(frame) for part in parts)


def picked_argument(node: ast.AST, wrapper: Frame) -> Call | None:
    """Describes `args[0]` or `kwargs["name"]` in a wrapper as a call that names the same parameter."""
    assert isinstance(wrapper.node, Function | ast.Lambda)
    if isinstance(node, ast.Subscript):
        owner, key = dotted(node.value), node.slice
    elif (
        isinstance(node, ast.Call)
        and node.args
        and dotted(node.func)[1:] in (["get"], ["pop"], ["setdefault"])
    ):
        owner, key = dotted(node.func)[:1], node.args[0]
    else:
        return None
    picked, arguments = getattr(key, "value", None), wrapper.node.args
    if arguments.vararg and owner == [arguments.vararg.arg] and isinstance(picked, int):
        return Call(ast.unparse(node), len(wrapper.parameters) + picked, forwards=True, result="passed on")
    if arguments.kwarg and owner == [arguments.kwarg.arg] and isinstance(picked, str):
        return Call(ast.unparse(node), keywords=(picked,), forwards=True, result="passed on")
    return None


def _star_parameters(frame: Frame) -> set[str]:
    functions = (each.node for each in frame.enclosing() if isinstance(each.node, Function | ast.Lambda))
    return {
        star.arg for function in functions for star in (function.args.vararg, function.args.kwarg) if star
    }


def _keys(node: ast.AST, frame: Frame) -> list[str] | None:
    """Returns the keys of a dictionary that is written out and never changed, or else None."""
    if isinstance(node, ast.Name):
        origins = frame.origins.get(node.id, ())
        mentions = sum(isinstance(other, ast.Name) and other.id == node.id for other in frame.nodes)
        if len(origins) != 1 or origins[0].steps or mentions != 2:
            return None
        node = origins[0].node
    keys: list[object] = [None]
    if isinstance(node, ast.Dict):
        keys = [key.value if isinstance(key, ast.Constant) else None for key in node.keys]
    elif isinstance(node, ast.Call) and dotted(node.func) == ["dict"] and not node.args:
        keys = [keyword.arg for keyword in node.keywords]
    return [str(key) for key in keys] if all(isinstance(key, str) for key in keys) else None
