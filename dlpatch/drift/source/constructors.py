"""Finds the signature of a class, from its constructor or from its fields."""

import ast
from inspect import Parameter

from dlpatch.drift.source import signatures
from dlpatch.drift.source.definitions import Definition, External
from dlpatch.drift.source.names import Names
from dlpatch.drift.source.syntax import Function, last_name

__all__ = ["constructor"]

_FIELD_DECORATORS = {"dataclass", "define", "frozen", "mutable"}
_FIELD_BASES = {"NamedTuple", "Struct", "BaseModel", "BaseSettings", "TypedDict"}
_KEYWORD_ONLY_BASES = {"BaseModel", "BaseSettings", "TypedDict"}


def constructor(names: Names, owner: Definition) -> tuple[list[Parameter], bool]:
    """Returns the constructor's parameters after `self`, and whether they are generated from fields."""
    mro = names.mro(owner)
    classes = [ancestor for ancestor in mro if isinstance(ancestor, Definition)]
    external = {ancestor.name.rpartition(".")[2] for ancestor in mro if isinstance(ancestor, External)}

    def has_fields(cls: Definition) -> bool:
        return bool(external & _FIELD_BASES or _field_decorator(names, cls))

    for method in ("__init__", "__new__"):
        for cls in classes:
            for member in reversed(names.own_member(cls, method)):
                if isinstance(member, Definition) and isinstance(member.node, Function):
                    parameters = signatures.parameters_of(member.node.args)
                    takes_self = bool(member.node.args.posonlyargs or member.node.args.args)
                    return parameters[1:] if takes_self else parameters, False
            if has_fields(cls) and _option(_field_decorator(names, cls), "init") is not False:
                fields: dict[str, Parameter | None] = {}
                for ancestor in filter(has_fields, reversed(classes[classes.index(cls) :])):
                    by_keyword = _option(_field_decorator(names, ancestor), "kw_only")
                    by_keyword = (
                        by_keyword or _option(ancestor.node, "kw_only") or external & _KEYWORD_ONLY_BASES
                    )
                    _add_fields(fields, ancestor, bool(by_keyword))
                return sorted((p for p in fields.values() if p), key=lambda parameter: parameter.kind), True
    return signatures.ANY_ARGUMENTS if external else [], False


def _field_decorator(names: Names, cls: Definition) -> ast.expr | None:
    """Returns the decorator that makes the class a dataclass, which may be a `dataclass_transform`."""
    assert isinstance(cls.node, ast.ClassDef)
    for decorator in cls.node.decorator_list:
        known = {last_name(decorator)}
        for candidate in names.expression(
            decorator.func if isinstance(decorator, ast.Call) else decorator, cls
        ):
            if isinstance(candidate, External):
                known.add(candidate.name.rpartition(".")[2])
            elif isinstance(candidate, Definition) and isinstance(candidate.node, Function):
                known.update(map(last_name, candidate.node.decorator_list))
        if known & {*_FIELD_DECORATORS, "dataclass_transform"}:
            return decorator
    return None


def _add_fields(fields: dict[str, Parameter | None], cls: Definition, by_keyword: bool) -> None:
    for name, binding in cls.members.in_order():
        node = binding.parse() if binding.kind is ast.AnnAssign else None
        if not isinstance(node, ast.AnnAssign) or not name.isidentifier():
            continue
        marker = ast.unparse(node.annotation).strip("'").partition("[")[0].rpartition(".")[2]
        if marker == "KW_ONLY":
            by_keyword = True
        elif marker == "ClassVar" or _option(_field_call(node.value), "init") is False:
            fields[name] = None
        else:
            keyword = _option(_field_call(node.value), "kw_only")
            keyword = by_keyword if keyword is None else keyword
            kind = Parameter.KEYWORD_ONLY if keyword else Parameter.POSITIONAL_OR_KEYWORD
            inherited = fields.get(name)
            default = inherited.default if inherited and not node.value else _default(node.value)
            fields[name] = Parameter(name, kind, default=default)


def _field_call(value: ast.expr | None) -> ast.Call | None:
    return value if isinstance(value, ast.Call) and last_name(value) in ("field", "Field") else None


def _default(value: ast.expr | None) -> object:
    if call := _field_call(value):
        options = {keyword.arg: keyword.value for keyword in call.keywords}
        if factory := options.get("default_factory") or options.get("factory"):
            value = factory.body if isinstance(factory, ast.Lambda) else ast.Call(factory, [], [])
        else:
            value = options.get("default") or next(iter(call.args), None)
            if isinstance(value, ast.Constant) and value.value is ...:
                value = None
    return signatures.default_of(value)


def _option(node: ast.AST | None, name: str) -> object:
    """Returns the constant that a call or a class statement passes under this keyword."""
    values = [keyword.value for keyword in getattr(node, "keywords", ()) if keyword.arg == name]
    return next((value.value for value in values if isinstance(value, ast.Constant)), None)
