"""Reads the signature and the hash of the code of a release's seams."""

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
from dlpatch.drift.source.names import Definition, External, Module, Names, Resolved, Unknown
from dlpatch.drift.source.syntax import Function, code_hash, code_text

__all__ = ["EXTERNAL", "MODULE", "VALUE", "Reader", "Reading"]

#: A lock holds these in place of a signature, for what is not a function or a class of the release.
VALUE, MODULE, EXTERNAL = "value", "module", "outside"

# These pick the modules that are worth parsing when a name is searched for in the whole release.
_DEFINES = [
    re.compile(p) for p in (rb"def (\w+)", rb"class (\w+)", rb"\n(?:    (?=\w+ = (?!None)))?(\w+) ?[:=]")
]


@dataclass(frozen=True)
class Reading:
    """A reading is what the source of one release says about one seam."""

    state: Literal["found", "missing", "unresolved"]
    signatures: tuple[str, ...] = ()  # several where `if` or `try` chooses between definitions
    code: str = ""  # its hash
    place: str = ""  # file:line of the definition, or the name of the module that it is
    reason: str = ""
    maybe_inherited: bool = False
    is_computed: bool = False


class Reader:
    """Reads seams from one release, each only once."""

    def __init__(self, files: Files, package: str) -> None:
        self._names = Names(files, package)
        self.readings: dict[str, Reading] = {}

    def read(self, seam: str) -> Reading:
        """Reads `module:attribute.path`, or a module alone. Raises SourceError if a file is damaged."""
        if seam not in self.readings:
            module, path = _split(seam)
            try:
                reading = self._generated(module, path) or self._describe(self._names.resolve(module, path))
            except (RecursionError, ValueError) as error:
                reading = Reading("unresolved", reason=f"its source cannot be followed ({error})")
            self.readings[seam] = reading
        return self.readings[seam]

    def text(self, seam: str) -> str:
        """Returns the code that the seam's hash covers, as source."""
        return code_text(self._nodes(self._names.resolve(*_split(seam)))) if self.read(seam).code else ""

    def modules_defining(self, seam: str) -> tuple[str, ...]:
        """Returns the other modules that define the seam's qualified name. A re-export does not count."""
        own, _, path = seam.partition(":")
        top = path.partition(".")[0]
        found = []
        for name in self._modules_by_name.get(top.encode(), ()):
            for module in self._names.module(name) if name != own else ():
                defines_top = isinstance(module, Module) and self._defines(module, top)
                if defines_top and self.read(f"{name}:{path}").state == "found":
                    found.append(name)
        return tuple(sorted(found))

    def _generated(self, module: str, path: list[str]) -> Reading | None:
        """Reads the generated `__init__` of a dataclass. Returns None for any other name."""
        for owner in self._names.resolve(module, path[:-1]) if path[-1:] == ["__init__"] else ():
            if isinstance(owner, Definition) and isinstance(owner.node, ast.ClassDef):
                parameters, from_fields = constructor(self._names, owner)
                if from_fields:
                    self_first = [Parameter("self", Parameter.POSITIONAL_OR_KEYWORD), *parameters]
                    return Reading("found", (signatures.write("def", self_first),), place=_place(owner))
        return None

    def _defines(self, module: Module, name: str) -> bool:
        candidates = self._names.resolve(module.name, [name])
        nodes = [m.node for m in candidates if isinstance(m, Definition) and m.module is module]
        # `Name = None` is only a placeholder for an import.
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

    def _describe(self, candidates: list[Resolved]) -> Reading:
        if not candidates:
            return Reading("missing")
        for candidate in candidates:
            if isinstance(candidate, Unknown):
                return Reading("unresolved", reason=candidate.reason, maybe_inherited=candidate.inherited)
        choices, nodes = _choices(candidates), self._nodes(candidates)
        return Reading(
            "found",
            tuple(dict.fromkeys(map(self._signature, choices))),
            code_hash(nodes) if nodes else "",
            _place(choices[0]),
            is_computed=any(isinstance(node, ast.Call | ast.Subscript | ast.Attribute) for node in nodes[:1]),
        )

    def _nodes(self, candidates: list[Resolved]) -> list[ast.AST]:
        is_chosen = len(_choices(candidates)) > 1
        nodes: list[ast.AST] = []
        for candidate in candidates:
            if isinstance(candidate, Definition):
                nodes += [*(candidate.binding.conditions if is_chosen else ()), *self._code(candidate)]
            elif isinstance(candidate, External):
                nodes.append(ast.Name(candidate.name))
        return nodes

    def _signature(self, candidate: Resolved) -> str:
        if not isinstance(candidate, Definition):
            return MODULE if isinstance(candidate, Module) else EXTERNAL
        if isinstance(candidate.node, Function | ast.Lambda):
            return signatures.of_function(candidate.node)
        if isinstance(candidate.node, ast.ClassDef):
            return signatures.write("class", constructor(self._names, candidate)[0])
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


def _choices(candidates: list[Resolved]) -> list[Resolved]:
    return [m for m in candidates if not (isinstance(m, Definition) and m.binding.modifies)] or candidates


def _place(candidate: Resolved) -> str:
    if isinstance(candidate, Definition):
        module = candidate.module
        path = module.name.replace(".", "/") + ("/__init__.py" if module.is_package else ".py")
        return f"{path}:{candidate.binding.statement.lineno}"
    return "" if isinstance(candidate, Unknown) else candidate.name
