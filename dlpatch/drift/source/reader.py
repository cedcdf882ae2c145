"""Reading one seam of a release: its signature and the hash of its code."""

import ast
import re
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from inspect import Parameter
from typing import Literal

from dlpatch.drift.source import signatures
from dlpatch.drift.source.constructors import constructor
from dlpatch.drift.source.files import Files
from dlpatch.drift.source.names import Definition, Meaning, Module, Names, Outside, Unknown
from dlpatch.drift.source.syntax import Function, code_hash, code_text

VALUE, MODULE, OUTSIDE = "value", "module", "outside"

# Finds the modules worth parsing when a name is looked for everywhere.
_DEFINES = [
    re.compile(p) for p in (rb"def (\w+)", rb"class (\w+)", rb"\n(?:    (?=\w+ = (?!None)))?(\w+) ?[:=]")
]


@dataclass(frozen=True)
class Reading:
    state: Literal["found", "missing", "unresolved"]
    signatures: tuple[str, ...] = ()  # several where `if` or `try` chooses between definitions
    code: str = ""  # its hash
    place: str = ""  # file:line of the definition, or the name of the module that it is
    reason: str = ""
    maybe_inherited: bool = False
    is_computed: bool = False


class Reader:
    def __init__(self, files: Files, package: str) -> None:
        self._names = Names(files, package)
        self.readings: dict[str, Reading] = {}

    def read(self, seam: str) -> Reading:
        """`seam` is `module:attribute.path`, or a module alone. Raises SourceError if a file is damaged."""
        if seam not in self.readings:
            module, path = _split(seam)
            try:
                reading = self._generated(module, path) or self._describe(self._names.resolve(module, path))
            except (RecursionError, ValueError) as error:
                reading = Reading("unresolved", reason=f"its source cannot be followed ({error})")
            self.readings[seam] = reading
        return self.readings[seam]

    def text(self, seam: str) -> str:
        """What the seam's hash was taken of, as source."""
        return code_text(self._nodes(self._names.resolve(*_split(seam)))) if self.read(seam).code else ""

    def namesakes(self, seam: str) -> tuple[str, ...]:
        """The other modules that define the seam's qualified name themselves."""
        own, _, path = seam.partition(":")
        top = path.partition(".")[0]
        found = []
        for name in self._modules_by_name.get(top.encode(), ()):
            for module in self._names.module(name) if name != own else ():
                if isinstance(module, Module) and self._defines(module, top):
                    found += [name] * (self.read(f"{name}:{path}").state == "found")
        return tuple(sorted(found))

    def _generated(self, module: str, path: list[str]) -> Reading | None:
        """The `__init__` that a dataclass is given."""
        for owner in self._names.resolve(module, path[:-1]) if path[-1:] == ["__init__"] else ():
            if isinstance(owner, Definition) and isinstance(owner.node, ast.ClassDef):
                parameters, from_fields = constructor(self._names, owner)
                if from_fields:
                    self_first = [Parameter("self", Parameter.POSITIONAL_OR_KEYWORD), *parameters]
                    return Reading("found", (signatures.write("def", self_first),), place=_place(owner))
        return None

    def _defines(self, module: Module, name: str) -> bool:
        meanings = self._names.resolve(module.name, [name])
        nodes = [m.node for m in meanings if isinstance(m, Definition) and m.module is module]
        # `Name = None` only holds the place of an import.
        return any(not isinstance(node, ast.Constant) or node.value is not None for node in nodes)

    @cached_property
    def _modules_by_name(self) -> dict[bytes, list[str]]:
        modules = defaultdict(list)
        for path in self._names.files.python_files(self._names.package.replace(".", "/")):
            source = b"\n" + (self._names.files.read(path) or b"")
            module = path.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
            for name in {name for pattern in _DEFINES for name in pattern.findall(source)}:
                modules[name].append(module)
        return modules

    def _describe(self, meanings: list[Meaning]) -> Reading:
        if not meanings:
            return Reading("missing")
        for meaning in meanings:
            if isinstance(meaning, Unknown):
                return Reading("unresolved", reason=meaning.reason, maybe_inherited=meaning.inherited)
        choices, nodes = _choices(meanings), self._nodes(meanings)
        return Reading(
            "found",
            tuple(dict.fromkeys(map(self._signature, choices))),
            code_hash(nodes) if nodes else "",
            _place(choices[0]),
            is_computed=any(isinstance(node, ast.Call | ast.Subscript | ast.Attribute) for node in nodes[:1]),
        )

    def _nodes(self, meanings: list[Meaning]) -> list[ast.AST]:
        is_chosen = len(_choices(meanings)) > 1
        nodes: list[ast.AST] = []
        for meaning in meanings:
            if isinstance(meaning, Definition):
                nodes += [*(meaning.binding.conditions if is_chosen else ()), *self._code(meaning)]
            elif isinstance(meaning, Outside):
                nodes.append(ast.Name(meaning.name))
        return nodes

    def _signature(self, meaning: Meaning) -> str:
        if not isinstance(meaning, Definition):
            return MODULE if isinstance(meaning, Module) else OUTSIDE
        if isinstance(meaning.node, Function | ast.Lambda):
            return signatures.of_function(meaning.node)
        if isinstance(meaning.node, ast.ClassDef):
            return signatures.write("class", constructor(self._names, meaning)[0])
        return VALUE

    def _code(self, definition: Definition) -> list[ast.AST]:
        node = definition.node
        if isinstance(node, ast.AnnAssign):  # declared without a value
            return [node.target]
        if not isinstance(node, ast.Call):
            return [node]
        # In `f = decorate(_f)`, the code of `_f` is the code of `f`.
        passed = [m for argument in node.args for m in self._names.expression(argument, definition)]
        functions = [m.node for m in passed if isinstance(m, Definition) and isinstance(m.node, Function)]
        return [node, *(part for function in functions for part in (function, function.args))]


def _split(seam: str) -> tuple[str, list[str]]:
    module, _, path = seam.partition(":")
    return module, path.split(".") if path else []


def _choices(meanings: list[Meaning]) -> list[Meaning]:
    return [m for m in meanings if not (isinstance(m, Definition) and m.binding.amends)] or meanings


def _place(meaning: Meaning) -> str:
    if isinstance(meaning, Definition):
        module = meaning.module
        path = module.name.replace(".", "/") + ("/__init__.py" if module.is_package else ".py")
        return f"{path}:{meaning.binding.statement.lineno}"
    return "" if isinstance(meaning, Unknown) else meaning.name
