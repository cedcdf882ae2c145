"""Works out which of the engine's modules, classes and objects an expression stands for.

It follows imports, annotations, assignments and the results of calls, through the code and the engine alike.
"""

import ast
import contextlib
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Literal

from dlpatch.base.modules import within
from dlpatch.drift.source.definitions import Definition, External, Module, Resolved
from dlpatch.drift.source.functions import traits_of_decorators
from dlpatch.drift.source.names import linearise
from dlpatch.drift.source.reader import Reader
from dlpatch.drift.source.scopes import STAR
from dlpatch.drift.source.syntax import Function, dotted, parse
from dlpatch.drift.usage import expressions, library
from dlpatch.drift.usage.code import Code
from dlpatch.drift.usage.frames import Frame, Origin
from dlpatch.drift.usage.values import (
    Class,
    ClassValue,
    Collection,
    FunctionValue,
    Hint,
    Instance,
    ModuleValue,
    Outside,
    Super,
    Text,
    Value,
    Values,
    take,
    union,
)

__all__ = ["Resolver", "Role"]


@dataclass(frozen=True)
class Role:
    """A role says that a function of the code wraps, replaces or builds a name of the engine."""

    kind: Literal["wrap", "replace", "build"]
    seam: str


class Resolver:
    """Resolves the expressions of one body of code against one release."""

    def __init__(self, code: Code, reader: Reader) -> None:
        self.code, self.reader, self._names = code, reader, reader.names
        #: The roles of each function, by its module and its first line.
        self.roles: dict[tuple[str, int], list[Role]] = defaultdict(list)
        self._known: dict[Hashable, Values] = {}
        self._orders: dict[Frame, list[Class]] = {}
        self._engine_frames: dict[object, Frame] = {}

    def is_engine(self, module: str) -> bool:
        return within(module, self._names.package)

    def infer(self, node: ast.AST | None, frame: Frame) -> Values:
        """Returns the values that an expression in this frame may have."""
        if isinstance(node, ast.Name):
            return self._with_tested_types(self._lookup(node.id, frame), node, frame)
        if isinstance(node, ast.Attribute):
            return self._with_tested_types(
                self.attribute(self.infer(node.value, frame), node.attr), node, frame
            )
        if isinstance(node, ast.Call):
            return self._call(node, frame)
        if isinstance(node, ast.Constant):
            return (Text(node.value),) if isinstance(node.value, str) else ()
        if isinstance(node, ast.Subscript):
            return expressions.subscript(self, node, frame)
        if isinstance(node, ast.Await | ast.NamedExpr):
            return self.infer(node.value, frame)
        if isinstance(node, ast.Lambda):
            return (FunctionValue(frame.inner(node)),)
        return expressions.combined(self, node, frame)

    def annotation(self, node: ast.AST | None, frame: Frame) -> Values:
        """Returns the values that an annotation describes."""
        groups: list[Values] = []
        for value in self.infer(node, frame):
            if isinstance(value, ClassValue):
                groups.append((Instance(value.cls),))
            elif isinstance(value, Hint):
                groups.append(value.values)
            elif isinstance(value, Text) and isinstance(node, ast.Constant):
                with contextlib.suppress(SyntaxError, IndexError):
                    groups.append(
                        self.annotation(getattr(parse(value.value.strip()).body[0], "value", None), frame)
                    )
            elif isinstance(value, Outside) and value.name.endswith(".Self") and frame.engine_class:
                groups.append((Instance(frame.engine_class),))
        return union(groups)

    def attribute(self, owners: Values, name: str) -> Values:
        groups: list[Values] = []
        for owner in owners:
            if isinstance(owner, ModuleValue):
                groups.append(self.imported(owner.name, name))
            elif isinstance(owner, Outside):
                groups.append((Outside(f"{owner.name}.{name}"),))
            elif isinstance(owner, Instance | ClassValue | Super):
                groups.append(self._once((owner, name), lambda owner=owner: self._member(owner, name)))  # type: ignore[misc]
        return union(groups)

    def imported(self, module: str, name: str = "") -> Values:
        """Returns the values of a module, or of one name in it."""
        if self.is_engine(module):
            return self.engine_name(f"{module}:{name}" if name else module)
        if not name:
            is_own = self.code.module(module) or self.code.files.has_folder(module.replace(".", "/"))
            return (ModuleValue(module) if is_own else Outside(module),)
        if self.code.module(f"{module}.{name}"):
            return (ModuleValue(f"{module}.{name}"),)
        frame = self.code.module(module)
        return self._lookup(name, frame) if frame else (Outside(f"{module}.{name}"),)

    def engine_name(self, seam: str) -> Values:
        """Returns the values of `module:path` in the engine. A class that has moved is followed."""

        def resolve() -> Values:
            module, _, path = seam.partition(":")
            found = self._names.resolve(module, path.split(".") if path else [])
            if not found and path[:1].isupper() and len(homes := self.reader.modules_defining(seam)) == 1:
                found = self._names.resolve(homes[0], path.split("."))
            return self._of_engine(found, seam)

        return self._once(seam, resolve)

    def seam_of(self, path: str) -> str:
        """Returns a dotted path of the engine as `module:attribute.path`."""
        parts = path.split(".")
        cuts = range(len(parts) - 1, 0, -1)
        cut = next((cut for cut in cuts if self._names.module(".".join(parts[:cut]))), len(parts))
        return ":".join(filter(None, [".".join(parts[:cut]), ".".join(parts[cut:])]))

    def ancestors(self, cls: Class) -> list[Class]:
        """Returns a class and those of its ancestors that are the code's or the engine's."""
        if isinstance(cls, Definition):
            return [ancestor for ancestor in self._names.mro(cls) if isinstance(ancestor, Definition)]
        if cls not in self._orders:
            self._orders[cls] = [cls]
            self._orders[cls] = linearise(cls, [self.ancestors(base.cls) for base in self.bases(cls)])
        return self._orders[cls]

    def bases(self, cls: Frame) -> list[ClassValue]:
        assert isinstance(cls.node, ast.ClassDef) and cls.parent
        values = union(self.infer(base, cls.parent) for base in cls.node.bases)
        return [value for value in values if isinstance(value, ClassValue) and value.cls is not cls]

    def member_seam(self, owner: Instance | ClassValue | Super, name: str) -> str | None:
        """Returns the engine's member that an attribute is, or None if it is one of the code's own."""
        seams = []
        for cls in self.ancestors(owner.cls)[isinstance(owner, Super) :]:
            if isinstance(cls, Frame):
                if any(origin.how == "defined" for origin in cls.origins.get(name, ())):
                    return None
            elif self.reader.read(seam := f"{cls.seam}.{name}").state == "found" or cls is owner.cls:
                return seam
            else:
                seams.append(seam)
        return seams[0] if seams and not self.own_origins(owner.cls, name) else None

    def own_origins(self, cls: Class, name: str) -> list[tuple[Origin, Frame]]:
        """Returns the places where the code's own classes give their objects an attribute."""
        own = (ancestor for ancestor in self.ancestors(cls) if isinstance(ancestor, Frame))
        return [place for ancestor in own for place in ancestor.attributes.get(name, ())]

    def results(self, function: Frame) -> Values:
        """Returns what the `return` statements of one of the code's functions give."""
        nodes = [node.value for node in function.nodes if isinstance(node, ast.Return)]
        nodes = [function.node.body] if isinstance(function.node, ast.Lambda) else nodes
        return self._once((function, "return"), lambda: union(self.infer(node, function) for node in nodes))

    def _once(self, key: Hashable, compute: Callable[[], Values]) -> Values:
        if key not in self._known:
            self._known[key] = ()  # for a value that depends on itself
            self._known[key] = compute()
        return self._known[key]

    def _lookup(self, name: str, start: Frame) -> Values:
        for frame in start.enclosing():
            if name in frame.origins:
                key = (frame, name)
                if key not in self._known:
                    self._known[key] = ()
                    # In `x = x.next`, the second origin builds on the first.
                    for origin in frame.origins[name]:
                        self._known[key] = union([self._known[key], self._origin(origin, frame)])
                return self._known[key]
        if module := start.engine_module:
            found = self._once((module, name), lambda: self._of_engine(self._names.for_types(module, name)))
        else:
            found = self._once((frame, STAR, name), lambda: self._starred(name, frame))
        return found or (Outside(f"builtins.{name}"),)

    def _starred(self, name: str, module: Frame) -> Values:
        origins = module.origins.get(STAR, ())
        values = union(self.imported(origin.module, name) for origin in origins)
        return tuple(value for value in values if not isinstance(value, Outside))

    def _with_tested_types(self, values: Values, node: ast.expr, frame: Frame) -> Values:
        if not frame.tested_types or not (tests := frame.tested_types.get(name := ".".join(dotted(node)))):
            return values
        tested = self._once(
            (frame, "is", name), lambda: union(self.annotation(test, frame) for test in tests)
        )
        return union([values, tested])

    def _origin(self, origin: Origin, frame: Frame) -> Values:
        node = origin.node
        if origin.how == "imported":
            return self.imported(origin.module, origin.name)
        if origin.how == "annotated":
            return self.annotation(node, frame)
        if isinstance(node, ast.arg):
            return self._parameter(node, frame)
        if isinstance(node, Function | ast.ClassDef):
            inner = frame.inner(node)
            return (ClassValue(inner) if isinstance(node, ast.ClassDef) else FunctionValue(inner),)
        values = self.infer(node, frame)
        for step in origin.steps:
            values = take(values, step)
        return values

    def _parameter(self, argument: ast.arg, frame: Frame) -> Values:
        assert isinstance(frame.node, Function | ast.Lambda)
        if argument in (frame.node.args.vararg, frame.node.args.kwarg):
            return ()
        position = frame.parameters.index(argument) if argument in frame.parameters else -1
        groups = [
            self.annotation(argument.annotation, frame.parent or self._engine_frame(frame.engine_class))
        ]
        if (owner := frame.owner) and isinstance(frame.node, Function):
            if position == 0:
                groups.append(_receiver(owner, frame.node))
            elif isinstance(owner, Frame) and (seam := self.member_seam(Super(owner), frame.node.name)):
                groups.append(self._engine_parameter(seam, argument.arg, position))
        for role in self.roles.get((frame.module, frame.first_line), ()) if frame.parent else ():
            if role.kind != "replace" and position == 0:
                originals = self.engine_name(role.seam) or (FunctionValue(None, role.seam),)
                groups.append(tuple(_as_original(value) for value in originals))
            elif role.kind != "build":
                groups.append(
                    self._engine_parameter(role.seam, argument.arg, position - (role.kind == "wrap"))
                )
        return union(groups)

    def _engine_parameter(self, seam: str, name: str, position: int) -> Values:
        """Returns what the engine passes to a function that stands in for one of its own."""
        groups: list[Values] = []
        functions = [value.function for value in self.engine_name(seam) if isinstance(value, FunctionValue)]
        for function in functions:
            if not isinstance(function, Definition) or not isinstance(function.node, Function):
                continue
            if position == 0 and function.owner:
                owners = [
                    v.cls for v in self.engine_name(seam.rpartition(".")[0]) if isinstance(v, ClassValue)
                ]
                groups += (_receiver(owner, function.node) for owner in owners)
            arguments = function.node.args
            positional = [*arguments.posonlyargs, *arguments.args]
            named = [argument for argument in (*positional, *arguments.kwonlyargs) if argument.arg == name]
            for argument in named or (positional[position : position + 1] if position >= 0 else ()):
                groups.append(self.annotation(argument.annotation, self._engine_frame(function)))
        return union(groups)

    def _member(self, owner: Instance | ClassValue | Super, name: str) -> Values:
        ancestors = self.ancestors(owner.cls)[isinstance(owner, Super) :]
        groups: list[Values] = []
        for cls in ancestors:
            if isinstance(cls, Frame):
                groups += (self._origin(*place) for place in cls.attributes.get(name, ()))
                is_defined = any(origin.how == "defined" for origin in cls.origins.get(name, ()))
            else:
                found = self._names.own_member(cls, name)
                groups.append(self._of_engine(found, self.member_seam(owner, name) or ""))
                is_defined = any(isinstance(value, FunctionValue) for value in groups[-1])
                if not groups[-1]:
                    groups.append(self._once((cls, "self", name), lambda cls=cls: self._assigned(cls, name)))  # type: ignore[misc]
            if is_defined or (isinstance(cls, Definition) and groups[-1]):
                break
        if name == "__init__" and not any(groups) and (seam := self.member_seam(owner, name)):
            groups.append((FunctionValue(None, seam),))
        return union(
            self._bound(value, owner) if isinstance(value, FunctionValue) else (value,)
            for value in union(groups)
        )

    def _assigned(self, cls: Definition, name: str) -> Values:
        """Returns what the methods of an engine's class assign to an attribute."""
        for binding in cls.instance_attributes.get(name, ()):
            if binding not in self._engine_frames:
                method = binding.parse()
                assert isinstance(method, Function)
                self._engine_frames[binding] = Frame(
                    method, cls.module.name, cls.module.is_package, None, cls
                )
            frame = self._engine_frames[binding]
            origins = frame.origins.get(f"{frame.parameters[0].arg}.{name}", ())
            if values := union(self._origin(origin, frame) for origin in origins):
                return tuple(value for value in values if not isinstance(value, FunctionValue | Text))
        return ()

    def _bound(self, value: FunctionValue, owner: Instance | ClassValue | Super) -> Values:
        function = value.function
        traits = (
            traits_of_decorators(function.node) if function and isinstance(function.node, Function) else []
        )
        if function and not function.owner:
            return (value,)
        if "property" in traits and not isinstance(owner, ClassValue):
            return self._result(value)
        is_bound = "class" in traits or ("static" not in traits and not isinstance(owner, ClassValue))
        return (replace(value, is_bound=is_bound),)

    def _of_engine(self, found: list[Resolved], seam: str = "") -> Values:
        groups: list[Values] = []
        for each in found:
            if isinstance(each, Module):
                groups.append((ModuleValue(each.name),))
            elif isinstance(each, External):
                groups.append((Outside(each.name),))
            elif isinstance(each, Definition) and each.is_class:
                groups.append((ClassValue(each, seam),))
            elif isinstance(each, Definition) and isinstance(each.node, Function):
                groups.append((FunctionValue(each, seam),))
            elif isinstance(each, Definition):
                groups.append(self._once(each, lambda each=each: self._variable(each)))  # type: ignore[misc]
        return union(groups)

    def _variable(self, definition: Definition) -> Values:
        frame = self._engine_frame(definition)
        values = self.annotation(getattr(definition.statement, "annotation", None), frame)
        values = values or self.infer(definition.value, frame)
        return tuple(value for value in values if not isinstance(value, FunctionValue | Text))

    def _engine_frame(self, definition: Definition | None) -> Frame:
        """Returns a frame in which the names around a definition of the engine can be looked up."""
        assert definition
        near = definition.owner or definition
        if near not in self._engine_frames:
            module = near.module
            self._engine_frames[near] = Frame(ast.Module([], []), module.name, module.is_package, None, near)
        return self._engine_frames[near]

    def _call(self, node: ast.Call, frame: Frame) -> Values:
        groups: list[Values] = []
        if isinstance(node.func, ast.Attribute):
            owners = self.infer(node.func.value, frame)
            groups += (library.call_method(o, node.func.attr) for o in owners if isinstance(o, Collection))
            callees = self.attribute(owners, node.func.attr)
        else:
            callees = self.infer(node.func, frame)
        for callee in callees:
            if isinstance(callee, ClassValue):
                groups.append((Instance(callee.cls),))
            elif isinstance(callee, FunctionValue):
                groups.append(self._result(callee))
            elif isinstance(callee, Outside):
                groups.append(expressions.call_outside(self, callee.name, node.args, frame))
        return union(groups)

    def _result(self, callee: FunctionValue) -> Values:
        function = callee.function
        returns = getattr(function and function.node, "returns", None)
        if isinstance(function, Frame):
            return self.annotation(returns, function.parent or function) or self.results(function)
        return self.annotation(returns, self._engine_frame(function)) if function and returns else ()


def _receiver(owner: Class, method: Function) -> Values:
    traits = traits_of_decorators(method)
    if "static" in traits:
        return ()
    return (ClassValue(owner) if "class" in traits or method.name == "__new__" else Instance(owner),)


def _as_original(value: Value) -> Value:
    return replace(value, is_original=True) if isinstance(value, FunctionValue) else value
