"""Walks through code, and notes each place that depends on a name of the engine."""

import ast
from collections.abc import Iterable, Iterator
from typing import Any, Literal

from dlpatch.drift.source import signatures
from dlpatch.drift.source.reader import MODULE
from dlpatch.drift.source.syntax import Function, last_name, statements_in
from dlpatch.drift.usage.calls import describe_call, forwards_arguments, picked_argument
from dlpatch.drift.usage.code import units_of
from dlpatch.drift.usage.frames import Frame, Scoped
from dlpatch.drift.usage.guards import Context, in_block, in_context, module_context
from dlpatch.drift.usage.monkey_patches import monkey_patches
from dlpatch.drift.usage.records import Call, Guard, Kind, Usage
from dlpatch.drift.usage.resolver import Resolver, Role
from dlpatch.drift.usage.subclasses import engine_bases, inherited, mentions
from dlpatch.drift.usage.values import (
    ClassValue,
    FunctionValue,
    Instance,
    ModuleValue,
    Outside,
    Super,
    Values,
    texts,
)
from dlpatch.packs.patch import Site

__all__ = ["find_usages"]

# These look at a function that they are given, and do not call it.
_INSPECTORS = {
    "wraps",
    "update_wrapper",
    "signature",
    "isinstance",
    "callable",
    "getattr",
    "hasattr",
    "setattr",
}


def find_usages(resolver: Resolver, modules: Iterable[str]) -> list[Usage]:
    """Returns the usages in these modules of the resolver's code."""
    finder = _Finder(resolver)
    for frame in filter(None, map(resolver.code.module, modules)):
        context = module_context(frame)
        for unit, statement in units_of(frame):
            finder.visit([(statement, context)], frame, unit)
    # Bodies come last, because a monkey patch tells what the parameters of its function are.
    while finder.pending:
        batch, finder.pending = finder.pending, []
        for frame, unit, context in batch:
            finder.visit_body(frame, unit, context)
    return finder.usages()


class _Finder:
    def __init__(self, resolver: Resolver) -> None:
        self.pending: list[tuple[Frame, str, Context]] = []
        self._resolver, self._reader = resolver, resolver.reader
        self._found: dict[Usage, Frame] = {}
        self._base_classes: set[object] = set()
        self._unit = ""

    def usages(self) -> list[Usage]:
        """Returns what was found. A class need not be complete if the code derives another from it."""
        found = self._found.items()
        return [
            usage for usage, frame in found if usage.kind != "subclassed" or frame not in self._base_classes
        ]

    def visit_body(self, frame: Frame, unit: str, context: Context) -> None:
        self._unit = unit
        if isinstance(frame.node, ast.ClassDef):
            self._base_classes.update(self._resolver.ancestors(frame)[1:])
            for seam, kind, owner, node, fields in inherited(frame, self._resolver):
                self._note(seam, kind, owner, node, context.guard(seam), holder=frame, **fields)
        for role in self._resolver.roles.get((frame.module, frame.first_line), ()):
            if role.kind == "build":
                self._built(role.seam, frame)
            for node in frame.nodes if role.kind == "wrap" else ():
                if call := picked_argument(node, frame):
                    self._note(role.seam, "called", frame, node, call=call)
        self.visit(in_block(frame.node.body, context), frame, unit)

    def visit(self, start: Iterable[tuple[ast.AST, Context]], frame: Frame, unit: str) -> None:
        self._unit = unit
        nodes: list[tuple[ast.AST, Context, ast.AST | None]] = [
            (node, context, None) for node, context in start
        ]
        for node, context, parent in nodes:
            if isinstance(node, Scoped):
                self.pending.append((frame.inner(node), unit, context.of_function()))
                nodes += [(part, context, node) for part in _header(node)]
                continue
            if isinstance(node, ast.Attribute):
                self._attribute(self._resolver.infer(node.value, frame), node.attr, node, frame, context)
            elif isinstance(node, ast.Call):
                self._call(node, parent, frame, context)
            elif isinstance(node, ast.Import | ast.ImportFrom):
                self._import(node, frame, context)
            if isinstance(node, ast.Assign | ast.Call):
                self._monkey_patches(node, frame, context)
            if not isinstance(node, ast.Name | ast.Constant):
                nodes += [(child, inside, node) for child, inside in in_context(node, context)]

    def _note(
        self,
        seam: str,
        kind: Kind,
        frame: Frame,
        node: ast.AST,
        guard: Guard = "",
        holder: Frame | None = None,
        **fields: Any,
    ) -> None:
        line = node.end_lineno if isinstance(node, ast.Attribute) else getattr(node, "lineno", 1)
        site = Site(str(self._resolver.code.paths[frame.module]), line or 1)
        holder = holder or frame
        self._found[Usage(seam, kind, holder.module, self._unit, site, guard, **fields)] = holder

    def _import(self, node: ast.Import | ast.ImportFrom, frame: Frame, context: Context) -> None:
        guard = context.guard()
        attempted = [
            seam for each in statements_in(list(context.attempt)) for seam, _ in self._imported(each, frame)
        ]
        if attempted and all(self._reader.read(seam).state == "found" for seam in attempted):
            guard = "fallback"
        runs = "" if context.is_conditional else "on call" if frame.parent else "on import"
        for seam, alias in self._imported(node, frame):
            self._note(seam, "imported", frame, alias, guard, runs=runs)
        for _, origin in frame.imports(node):
            whole = f"{origin.module}.{origin.name}" if origin.name else getattr(origin.node, "name", "")
            for module in {whole, origin.module} & self._resolver.code.paths.keys():
                self._note(module, "own import", frame, node, guard)

    def _imported(self, node: ast.stmt, frame: Frame) -> Iterator[tuple[str, ast.AST]]:
        for _, origin in frame.imports(node) if isinstance(node, ast.Import | ast.ImportFrom) else ():
            assert isinstance(origin.node, ast.alias)
            module = origin.module if origin.name else origin.node.name
            if self._resolver.is_engine(module):
                yield f"{module}:{origin.name}" if origin.name not in ("", "*") else module, origin.node

    def _attribute(
        self, owners: Values, name: str, node: ast.AST, frame: Frame, context: Context, **how: Any
    ) -> None:
        guard = how.get("guard") or context.guard(name)
        is_set = how.get("is_set") or isinstance(getattr(node, "ctx", None), ast.Store)
        if not owners:
            self._note(name, "untyped", frame, node, guard)
        for owner in owners:
            if isinstance(owner, ModuleValue) and self._resolver.is_engine(owner.name):
                seam = f"{owner.name}:{name}"
                is_submodule = self._reader.read(seam).signatures == (MODULE,)
                if not is_submodule and not name.startswith("__"):
                    self._note(seam, "imported", frame, node, guard, sets="engine" if is_set else "")
            elif isinstance(owner, Instance | ClassValue | Super):
                if not (member := self._resolver.member_seam(owner, name)):
                    self._note(name, "own", frame, node)
                    continue
                is_own = isinstance(owner.cls, Frame) and (
                    is_set or self._resolver.own_origins(owner.cls, name)
                )
                self._note(
                    member, "member", frame, node, guard, sets="own" if is_own else "engine" if is_set else ""
                )

    def _call(self, node: ast.Call, parent: ast.AST | None, frame: Frame, context: Context) -> None:
        callees = self._resolver.infer(node.func, frame)
        guard = context.guard(last_name(node))
        for callee in callees:
            if isinstance(callee, ClassValue):
                for cls in self._resolver.ancestors(callee.cls):
                    if isinstance(cls, Frame):
                        self._note(f"{getattr(cls.node, 'name', '')}()", "own", frame, node)
            if isinstance(callee, Outside):
                self._reflection(callee.name, node, frame, context)
            elif isinstance(callee, FunctionValue) and callee.seam:
                result = _result(parent, callee.is_original)
                self._note(
                    callee.seam,
                    "called",
                    frame,
                    node,
                    guard,
                    call=describe_call(node, frame, callee.is_bound, result),
                )
            elif isinstance(callee, ClassValue) and (seam := self._constructor(callee)):
                self._note(seam, "called", frame, node, guard, call=describe_call(node, frame, False, "used"))
        is_engines = any(getattr(callee, "seam", "") for callee in callees)
        if not is_engines and last_name(node) not in _INSPECTORS:
            self._handed_over(node, frame, guard)

    def _constructor(self, callee: ClassValue) -> str | None:
        """Returns the engine's class whose constructor takes the arguments of a call of this class."""
        if not isinstance(callee.cls, Frame):
            return callee.seam or callee.cls.seam
        own = [cls for cls in self._resolver.ancestors(callee.cls) if isinstance(cls, Frame)]
        if any("__init__" in cls.origins or getattr(cls.node, "decorator_list", ()) for cls in own):
            return None
        return next(iter(engine_bases(callee.cls, self._resolver)), None)

    def _handed_over(self, node: ast.Call, frame: Frame, guard: Guard) -> None:
        """Notes the engine's functions that are given to other code, which calls them in an unknown way."""
        for argument in (*node.args, *(keyword.value for keyword in node.keywords)):
            values = (
                self._resolver.infer(argument, frame)
                if isinstance(argument, ast.Name | ast.Attribute)
                else ()
            )
            for value in values:
                if isinstance(value, FunctionValue) and value.seam:
                    forwards = forwards_arguments(node, frame)
                    call = Call(
                        f"{ast.unparse(argument)}(...)",
                        forwards=forwards,
                        is_opaque=not forwards,
                        result="passed on",
                    )
                    self._note(value.seam, "called", frame, argument, guard, call=call)

    def _reflection(self, function: str, node: ast.Call, frame: Frame, context: Context) -> None:
        """Notes the names that the standard library is given as text or as keywords."""
        arguments = (
            [self._resolver.infer(argument, frame) for argument in node.args[:2]]
            if function.startswith(("builtins.", "dataclasses.", "importlib."))
            else []
        )
        if (
            function in ("builtins.getattr", "builtins.hasattr", "builtins.setattr", "builtins.delattr")
            and len(arguments) == 2
        ):
            is_probe = function.endswith("hasattr") or (function.endswith("getattr") and len(node.args) > 2)
            is_probe |= ast.unparse(node.args[1]) in context.probed
            for name in filter(str.isidentifier, texts(arguments[1])):
                guard = "fallback" if is_probe else ""
                self._attribute(
                    arguments[0], name, node, frame, context, guard=guard, is_set=function.endswith("setattr")
                )
        elif function == "dataclasses.replace" and arguments:
            for name in filter(None, (keyword.arg for keyword in node.keywords)):
                self._attribute(arguments[0], name, node, frame, context)
        elif function == "importlib.import_module" and arguments:
            for module in filter(self._resolver.is_engine, texts(arguments[0])):
                self._note(module, "imported", frame, node, context.guard())

    def _monkey_patches(self, node: ast.AST, frame: Frame, context: Context) -> None:
        for patch in monkey_patches(node, frame, self._resolver):
            value = patch.value
            if isinstance(value, ast.Call) and last_name(value) in (
                "staticmethod",
                "classmethod",
                "property",
            ):
                value = next(iter(value.args), None)
            values = self._resolver.infer(value, frame)
            guard = context.guard(patch.seam.replace(":", ".").rpartition(".")[2])
            stand_ins = self._stand_ins(patch.seam, values)
            for signature, stand_in in stand_ins:
                calls = self._uses_original(patch.seam, stand_in)
                self._note(
                    patch.seam, "patched", frame, node, guard, signature=signature, calls_original=calls
                )
            if not stand_ins:
                self._note(
                    patch.seam,
                    "patched",
                    frame,
                    node,
                    guard,
                    calls_original=not isinstance(value, ast.Name | ast.Attribute),
                )

    def _built(self, seam: str, function: Frame) -> None:
        if mentions(function.node, {parameter.arg for parameter in function.parameters[:1]}):
            self._note(seam, "derived", function, function.node)
        for signature, stand_in in self._stand_ins(seam, self._resolver.results(function)):
            # A decorator such as `wraps` decides which signature the check at import sees.
            is_disguised = isinstance(stand_in.node, Function) and stand_in.node.decorator_list
            kind: Kind = "patched" if is_disguised else "built"
            self._note(
                seam, kind, stand_in, stand_in.node, holder=function, signature=signature, calls_original=True
            )

    def _stand_ins(self, seam: str, values: Values) -> list[tuple[str | None, Frame]]:
        """Returns the code's functions and classes with their signatures, and notes their role."""
        found: list[tuple[str | None, Frame]] = []
        for value in values:
            if (
                isinstance(value, FunctionValue)
                and isinstance(function := value.function, Frame)
                and not value.is_bound
            ):
                assert isinstance(function.node, Function | ast.Lambda)
                self._resolver.roles[function.module, function.first_line].append(Role("replace", seam))
                found.append((signatures.of_function(function.node), function))
            elif isinstance(value, ClassValue) and isinstance(value.cls, Frame):
                own = [cls for cls in self._resolver.ancestors(value.cls) if isinstance(cls, Frame)]
                nodes = [origin.node for cls in own for origin in cls.origins.get("__init__", ())]
                constructors = [
                    signatures.of_constructor(node) for node in nodes if isinstance(node, Function)
                ]
                found.append((next(iter(constructors), None), value.cls))
        return found

    def _uses_original(self, seam: str, stand_in: Frame) -> bool:
        if isinstance(stand_in.node, ast.ClassDef):
            return bool(engine_bases(stand_in, self._resolver))
        callees = (
            self._resolver.infer(node.func, stand_in) for node in stand_in.nodes if isinstance(node, ast.Call)
        )
        originals = [getattr(value, "function", None) for value in self._resolver.engine_name(seam)]
        return any(
            isinstance(v, FunctionValue) and v.function in originals for values in callees for v in values
        )


def _header(node: Scoped) -> list[ast.AST]:
    """Returns the expressions of a definition that run where it stands."""
    parts: list[ast.AST | None] = [*getattr(node, "decorator_list", ()), *getattr(node, "bases", ())]
    if isinstance(node, Function | ast.Lambda):
        parts += [*node.args.defaults, *node.args.kw_defaults]
    return [part for part in parts if part]


def _result(parent: ast.AST | None, is_original: bool) -> Literal["used", "awaited", "passed on"]:
    if isinstance(parent, ast.Await):
        return "awaited"
    return "passed on" if is_original and isinstance(parent, ast.Return) else "used"
