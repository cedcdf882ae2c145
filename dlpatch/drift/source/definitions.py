"""What a name in a release can stand for."""

import ast
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from dlpatch.drift.source.scopes import Binding, Scope, SourceText
from dlpatch.drift.source.syntax import Function, dotted, last_name, statements_in

__all__ = ["Definition", "External", "Module", "Resolved", "Unknown", "attributes_set_by"]

# These give an object the attribute that their string argument names.
_SETTERS = (
    "setattr",
    "__setattr__",
    "register_buffer",
    "register_parameter",
    "add_module",
    "register_module",
)


@dataclass(eq=False)
class Module:
    """This is a module of the release."""

    name: str
    is_package: bool
    text: SourceText
    scope: Scope


@dataclass(eq=False)
class Definition:
    """A definition is a function, a class, or the statement that gives a name its value."""

    module: Module
    scope: Scope  # the module's, or that of the class around it
    binding: Binding
    name: str
    owner: "Definition | None" = None  # the class around it

    @property
    def seam(self) -> str:
        return f"{self.owner.seam}.{self.name}" if self.owner else f"{self.module.name}:{self.name}"

    @property
    def is_class(self) -> bool:
        return self.binding.kind is ast.ClassDef

    @property
    def statement(self) -> ast.stmt:
        """Returns the statement. A function or a class comes without its body."""
        return self._outline[0]

    @property
    def members(self) -> Scope:
        return self._outline[1]

    @property
    def value(self) -> ast.expr | None:
        """Returns what a plain assignment gives the name."""
        return getattr(self.statement, "value", None) if self.binding.assigns else None

    @property
    def node(self) -> ast.AST:
        return self.value or self.statement

    def whole(self) -> ast.AST:
        """Returns the node with its body."""
        return self.binding.parse() if isinstance(self.node, Function | ast.ClassDef) else self.node

    @cached_property
    def instance_attributes(self) -> dict[str, list[Binding]]:
        """Maps each attribute that the methods of this class set on `self` to those methods."""
        found = defaultdict(list)
        for name, binding in self.members.in_order():
            if binding.kind in (ast.FunctionDef, ast.AsyncFunctionDef):
                method = binding.parse()
                assert isinstance(method, Function)
                for attribute in dict.fromkeys(attribute for attribute, _ in attributes_set_by(method)):
                    found[attribute].append(binding)
            elif name == "__slots__":
                for part in ast.walk(binding.parse()):
                    if isinstance(part, ast.Constant) and isinstance(part.value, str):
                        found.setdefault(part.value, [])
        return dict(found)

    @cached_property
    def _outline(self) -> tuple[ast.stmt, Scope]:
        statement = self.binding.parse()
        body = statement.body if isinstance(statement, ast.ClassDef) else []
        members = Scope(body, self.module.text, self.binding.line - statement.lineno)
        if isinstance(statement, Function | ast.ClassDef):
            statement.body = []
        return statement, members


@dataclass(frozen=True)
class External:
    """An external name belongs to another distribution."""

    name: str


@dataclass(frozen=True)
class Unknown:
    """This stands for a name whose definition cannot be read from source."""

    reason: str
    inherited: bool = False  # the class does not have it, unless from a base that cannot be read
    is_fault: bool = False  # the source is there, and cannot be parsed


Resolved = Module | Definition | External | Unknown


def attributes_set_by(method: Function) -> Iterator[tuple[str, ast.stmt]]:
    """Yields each attribute that a method sets on its first parameter, with the statement that does so."""
    receiver = [argument.arg for argument in (*method.args.posonlyargs, *method.args.args)][:1]
    for statement in statements_in(method.body):
        if isinstance(statement, ast.Expr) and isinstance(call := statement.value, ast.Call):
            on_receiver = any(dotted(part)[:1] == receiver for part in (call.func, *call.args[:1]))
            if on_receiver and last_name(call) in _SETTERS:
                for argument in call.args[:2]:
                    if isinstance(argument, ast.Constant) and isinstance(argument.value, str):
                        yield argument.value, statement
                        break
        targets = [*getattr(statement, "targets", ()), getattr(statement, "target", None)]
        targets += [item.optional_vars for item in getattr(statement, "items", ())]
        for target in targets if not isinstance(statement, ast.Delete | ast.AugAssign) else ():
            if isinstance(target, ast.Tuple | ast.List):
                targets += target.elts
            elif isinstance(target, ast.Attribute) and receiver and dotted(target.value) == receiver:
                yield target.attr, statement
