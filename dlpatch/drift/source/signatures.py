"""Writes and reads signatures in a lock's form: `def(a, b=1)`, `async def(a)`, `class(a, *, b=None)`."""

import ast
import functools
from inspect import Parameter, Signature

from dlpatch.drift.source.syntax import Function, code_hash, code_text, parse

__all__ = [
    "ANY_ARGUMENTS",
    "Default",
    "default_of",
    "explain",
    "have_other_defaults",
    "is_async",
    "of_constructor",
    "of_function",
    "parameters_of",
    "positional_names",
    "read",
    "write",
]

ANY_ARGUMENTS = [Parameter("args", Parameter.VAR_POSITIONAL), Parameter("kwargs", Parameter.VAR_KEYWORD)]

# Expressions that every supported Python writes out in the same way.
_PORTABLE = (
    *(ast.Constant, ast.Name, ast.Attribute, ast.Call, ast.keyword, ast.Tuple, ast.List, ast.Dict, ast.Set),
    *(ast.UnaryOp, ast.BinOp, ast.unaryop, ast.operator, ast.expr_context),
)
_LONGEST_DEFAULT = 60


class Default(str):
    """This is the source text of a default value. A Signature prints it without quotes."""

    def __repr__(self) -> str:
        return str(self)


def default_of(node: ast.expr | None) -> object:
    if node is None:
        return Parameter.empty
    parts = list(ast.walk(node))
    # Which characters `repr` escapes depends on the Python's Unicode tables.
    strings = [part.value for part in parts if isinstance(part, ast.Constant) and isinstance(part.value, str)]
    if all(isinstance(part, _PORTABLE) for part in parts) and all(map(str.isascii, strings)):
        text = code_text([node])
        if len(text) <= _LONGEST_DEFAULT:
            return Default(text)
    return Default(f"expression_{code_hash([node])[:8]}")


def parameters_of(arguments: ast.arguments) -> list[Parameter]:
    positional = [*arguments.posonlyargs, *arguments.args]
    defaults = [None] * (len(positional) - len(arguments.defaults)) + arguments.defaults
    parameters = [
        Parameter(
            argument.arg,
            Parameter.POSITIONAL_ONLY
            if argument in arguments.posonlyargs
            else Parameter.POSITIONAL_OR_KEYWORD,
            default=default_of(default),
        )
        for argument, default in zip(positional, defaults, strict=True)
    ]
    if arguments.vararg:
        parameters.append(Parameter(arguments.vararg.arg, Parameter.VAR_POSITIONAL))
    for argument, default in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True):
        parameters.append(Parameter(argument.arg, Parameter.KEYWORD_ONLY, default=default_of(default)))
    if arguments.kwarg:
        parameters.append(Parameter(arguments.kwarg.arg, Parameter.VAR_KEYWORD))
    return parameters


def write(keyword: str, parameters: list[Parameter]) -> str:
    """Returns the text of a signature. Raises ValueError for parameters that Python would refuse."""
    return f"{keyword}{Signature(parameters)}"


def of_function(node: Function | ast.Lambda) -> str:
    return write("async def" if isinstance(node, ast.AsyncFunctionDef) else "def", parameters_of(node.args))


def of_constructor(node: Function) -> str:
    """Returns the signature that an `__init__` gives its class."""
    takes_self = bool(node.args.posonlyargs or node.args.args)
    return write("class", parameters_of(node.args)[takes_self:])


@functools.lru_cache(maxsize=1024)
def read(text: str) -> Signature | None:
    """Parses the text of a signature. Returns None for a value or a module."""
    _, bracket, rest = text.partition("(")
    if not bracket:
        return None
    function = parse(f"def _({rest}: pass").body[0]
    assert isinstance(function, ast.FunctionDef)
    return Signature(parameters_of(function.args))


def is_async(text: str) -> bool:
    return text.startswith("async ")


def positional_names(signature: Signature) -> list[str]:
    return [name for name, p in signature.parameters.items() if p.kind <= Parameter.POSITIONAL_OR_KEYWORD]


def have_other_defaults(old_texts: tuple[str, ...], new_texts: tuple[str, ...]) -> bool:
    """Tells whether a parameter that had a default has another one."""
    pairs = ((read(old), read(new)) for old, new in zip(old_texts, new_texts, strict=False))
    return any(
        Parameter.empty not in (was.default, new.parameters[name].default)
        and was.default != new.parameters[name].default
        for old, new in pairs
        if old and new
        for name, was in old.parameters.items()
        if name in new.parameters
    )


def explain(old_text: str, new_text: str) -> list[str]:
    """Describes how two signatures differ."""
    old, new = read(old_text), read(new_text)
    if old is None or new is None:
        return [f"it was a {old_text.partition('(')[0]} and is now a {new_text.partition('(')[0]}"]
    changes = []
    if is_async(old_text) != is_async(new_text):
        changes.append(f"it is {'now' if is_async(new_text) else 'no longer'} async")
    before, after = positional_names(old), positional_names(new)
    shifted = [name for name in before if name in after and before.index(name) != after.index(name)]
    for name, parameter in new.parameters.items():
        was = old.parameters.get(name)
        if was is None:
            inserted = name in after and any(after.index(name) < after.index(other) for other in shifted)
            required = parameter.default is Parameter.empty and parameter.kind not in (
                Parameter.VAR_POSITIONAL,
                Parameter.VAR_KEYWORD,
            )
            change = f"`{name}` is {'inserted in the middle' if inserted else 'new'}"
            changes.append(change + (" and required" if required else ""))
        elif was.kind != parameter.kind:
            changes.append(f"`{name}` was {was.kind.description} and is now {parameter.kind.description}")
        elif was.default != parameter.default:
            changes.append(f"`{was}` is now `{parameter}`")
    changes += [f"`{name}` is gone" for name in old.parameters if name not in new.parameters]
    if shifted:
        changes.append(f"positional callers break from `{shifted[0]}` on")
    return changes
