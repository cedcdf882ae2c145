"""Reads the signature and the hash of the code of a release's seams."""

import ast
import contextlib
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from inspect import Parameter
from typing import Any, Literal, TypeVar

from dlpatch.drift.source import functions, signatures
from dlpatch.drift.source.constructors import constructor
from dlpatch.drift.source.definitions import (
    Definition,
    External,
    Module,
    Resolved,
    Unknown,
    attributes_set_by,
)
from dlpatch.drift.source.files import Files
from dlpatch.drift.source.names import Names
from dlpatch.drift.source.syntax import Function, code_hash, code_text, last_name
from dlpatch.errors import SourceError

__all__ = ["EXTERNAL", "MODULE", "VALUE", "Reader", "Reading"]

Answer = TypeVar("Answer")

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
    place: str = ""  # file:line of the definition, or the name of the module that it is
    reason: str = ""
    is_fault: bool = False  # its source cannot be parsed
    maybe_inherited: bool = False
    is_computed: bool = False
    only_on_instances: bool = False
    traits: tuple[functions.Trait, ...] = ()


class Reader:
    """Answers questions about one release, each only once.

    Its methods raise SourceError for a damaged file.
    """

    def __init__(self, files: Files, package: str) -> None:
        self.names = Names(files, package)
        #: The answers so far, in a form that JSON can hold.
        self.answers: dict[str, Any] = {}

    def remember(self, question: str, answer: Callable[[], Answer]) -> Answer:
        """Returns the answer to a question, which is worked out once.

        It must be plain data, with no tuple.
        """
        if question not in self.answers:
            self.answers[question] = answer()
        return self.answers[question]  # type: ignore[no-any-return]

    def read(self, seam: str) -> Reading:
        """Reads `module:attribute.path`, or a module alone."""
        fields = self.remember(seam, lambda: vars(self._read(seam)))
        tuples: dict[str, Any] = {key: tuple(fields[key]) for key in ("signatures", "traits")}
        return Reading(**fields | tuples)

    def code(self, seam: str) -> str:
        """Returns the hash of the seam's code, or nothing for a seam that has none."""
        return self.remember(f"code {seam}", lambda: code_hash(nodes) if (nodes := self._nodes(seam)) else "")

    def text(self, seam: str) -> str:
        """Returns the code that the seam's hash covers, as source."""
        return code_text(self._nodes(seam))

    def modules_defining(self, seam: str) -> tuple[str, ...]:
        """Returns the other modules that define the seam's qualified name. A re-export does not count."""
        return tuple(self.remember(f"namesakes {seam}", lambda: sorted(self._modules_defining(seam))))

    def abstract_methods(self, seam: str) -> list[str]:
        """Returns the methods without which a subclass of this class cannot be instantiated."""
        return self.remember(f"abstract {seam}", lambda: sorted(set(self._abstract_methods(seam))))

    def classes_in(self, module: str) -> list[Definition]:
        """Returns the classes that a module defines."""
        scopes = [found.scope for found in self.names.module(module) if isinstance(found, Module)]
        names = [name for scope in scopes for name, bound in scope.in_order() if bound.kind is ast.ClassDef]
        return [cls for name in dict.fromkeys(names) for cls in self._classes(f"{module}:{name}")]

    def has_own(self, cls: Definition, name: str) -> bool:
        return bool(self.names.own_member(cls, name))

    def subclasses_beside(self, seam: str) -> list[str]:
        """Returns the subclasses that exist as soon as the class's own module has run."""

        def find() -> list[str]:
            pairs = (
                (cls, other) for cls in self._classes(seam) for other in self.classes_in(cls.module.name)
            )
            return [other.seam for cls, other in pairs if cls in self.names.mro(other)[1:]]

        return self.remember(f"subclasses {seam}", find)

    def names_beside(self, seam: str) -> list[str]:
        """Returns the names that the seam's module or class defines, to suggest one."""
        module, path = _split(seam)
        scopes = [found.scope for found in self.names.resolve(module, path[:-1]) if isinstance(found, Module)]
        for cls in self._ancestors(module, path[:-1]):
            scopes.append(cls.members)
        return [name for scope in scopes for name, _ in scope.in_order()]

    def sources(self) -> Iterator[tuple[str, bytes]]:
        """Yields each module of the release with its source. One that cannot be read is left out."""
        for path in self.names.files.python_files(self.names.package.replace(".", "/")):
            with contextlib.suppress(SourceError):
                source = self.names.files.read(path) or b""
                yield path.removesuffix(".py").removesuffix("/__init__").replace("/", "."), source

    def _read(self, seam: str) -> Reading:
        module, path = _split(seam)
        try:
            reading = self._generated(module, path) or self._describe(self.names.resolve(module, path))
        except (SyntaxError, ValueError) as error:
            return Reading("unresolved", reason=f"its source cannot be followed ({error})", is_fault=True)
        if reading.state == "missing" or reading.maybe_inherited:
            return self._on_instances(module, path) or reading
        return reading

    def _on_instances(self, module: str, path: list[str]) -> Reading | None:
        ancestors = self._ancestors(module, path[:-1])
        for cls in ancestors:
            if path[-1] in cls.instance_attributes:
                return Reading("found", (VALUE,), _place(cls), only_on_instances=True)
        if any(self.names.own_member(cls, "__getattr__") for cls in ancestors):
            return Reading(
                "unresolved", reason="its class makes attributes at run time", maybe_inherited=True
            )
        return None

    def _generated(self, module: str, path: list[str]) -> Reading | None:
        """Reads the generated `__init__` of a dataclass. Returns None for any other name."""
        for owner in self.names.resolve(module, path[:-1]) if path[-1:] == ["__init__"] else ():
            if isinstance(owner, Definition) and owner.is_class:
                parameters, from_fields = constructor(self.names, owner)
                if from_fields:
                    self_first = [Parameter("self", Parameter.POSITIONAL_OR_KEYWORD), *parameters]
                    return Reading("found", (signatures.write("def", self_first),), place=_place(owner))
        return None

    def _classes(self, seam: str) -> list[Definition]:
        found = self.names.resolve(*_split(seam))
        return [each for each in found if isinstance(each, Definition) and each.is_class]

    def _ancestors(self, module: str, path: list[str]) -> list[Definition]:
        orders = (self.names.mro(cls) for cls in self._classes(f"{module}:{'.'.join(path)}"))
        return [cls for order in orders for cls in order if isinstance(cls, Definition)]

    def _abstract_methods(self, seam: str) -> Iterator[str]:
        ancestors = self._ancestors(*_split(seam))
        if not any(functions.enforces_abstract_methods(cls) for cls in ancestors):
            return
        for cls in ancestors:
            for name, binding in cls.members.in_order():
                if binding.span[0] < binding.line and "abstract" in self.read(f"{seam}.{name}").traits:
                    yield name

    def _modules_defining(self, seam: str) -> Iterator[str]:
        own, _, path = seam.partition(":")
        top = path.partition(".")[0]
        for name in self._modules_by_name.get(top.encode(), ()):
            with self.names.passing(name):
                if name != own and self._defines(name, top) and self.read(f"{name}:{path}").state == "found":
                    yield name

    def _defines(self, module: str, name: str) -> bool:
        candidates = self.names.resolve(module, [name])
        own = [m for m in candidates if isinstance(m, Definition) and m.module.name == module]
        # `Name = None` is only a placeholder for an import.
        return any(not isinstance(m.value, ast.Constant) or m.value.value is not None for m in own)

    @cached_property
    def _modules_by_name(self) -> dict[bytes, list[str]]:
        modules = defaultdict(list)
        for module, source in self.sources():
            for name in {name for pattern in _DEFINES for name in pattern.findall(b"\n" + source)}:
                modules[name].append(module)
        return modules

    def _describe(self, candidates: list[Resolved]) -> Reading:
        if not candidates:
            return Reading("missing")
        for each in candidates:
            if isinstance(each, Unknown):
                return Reading(
                    "unresolved", reason=each.reason, maybe_inherited=each.inherited, is_fault=each.is_fault
                )
        choices = _choices(candidates)
        definitions = [each for each in choices if isinstance(each, Definition)]
        return Reading(
            "found",
            tuple(dict.fromkeys(map(self._signature, choices))),
            _place(choices[0]),
            is_computed=any(
                isinstance(m.node, ast.Call | ast.Subscript | ast.Attribute) for m in definitions
            ),
            only_on_instances=all(_is_bare_field(each) for each in choices),
            traits=tuple(sorted({trait for m in definitions for trait in functions.traits(self.names, m)})),
        )

    def _nodes(self, seam: str) -> list[ast.AST]:
        module, path = _split(seam)
        if self.read(seam).state != "found" or self._generated(module, path):
            return []
        candidates = self.names.resolve(module, path)
        is_chosen = len(_choices(candidates)) > 1
        nodes: list[ast.AST] = []
        for candidate in candidates:
            if isinstance(candidate, Definition):
                nodes += [*(candidate.binding.conditions if is_chosen else ()), *self._code(candidate)]
            elif isinstance(candidate, External):
                nodes.append(ast.Name(candidate.name))
        return nodes or list(self._assignments(module, path))

    def _assignments(self, module: str, path: list[str]) -> Iterator[ast.AST]:
        for cls in self._ancestors(module, path[:-1]):
            for binding in cls.instance_attributes.get(path[-1], ()):
                method = binding.parse()
                assert isinstance(method, Function)
                yield from (statement for name, statement in attributes_set_by(method) if name == path[-1])

    def _signature(self, candidate: Resolved) -> str:
        if not isinstance(candidate, Definition):
            return MODULE if isinstance(candidate, Module) else EXTERNAL
        if isinstance(candidate.node, Function | ast.Lambda):
            return signatures.of_function(candidate.node)
        if candidate.is_class:
            return signatures.write("class", constructor(self.names, candidate)[0])
        return VALUE

    def _code(self, definition: Definition) -> list[ast.AST]:
        node = definition.whole()
        if isinstance(node, ast.AnnAssign):  # declared without a value
            return [node.target]
        if not isinstance(node, ast.Call):
            return [node]
        # In `f = decorate(_f)`, the code of `_f` is the code of `f`.
        passed = [m for argument in node.args for m in self.names.expression(argument, definition)]
        wholes = [m.whole() for m in passed if isinstance(m, Definition) and isinstance(m.node, Function)]
        return [node, *(part for f in wholes if isinstance(f, Function) for part in (f, f.args))]


def _split(seam: str) -> tuple[str, list[str]]:
    module, _, path = seam.partition(":")
    return module, path.split(".") if path else []


def _choices(candidates: list[Resolved]) -> list[Resolved]:
    return [m for m in candidates if not (isinstance(m, Definition) and m.binding.modifies)] or candidates


def _is_bare_field(candidate: Resolved) -> bool:
    if not isinstance(candidate, Definition) or not candidate.owner:
        return False
    return isinstance(candidate.node, ast.AnnAssign) and last_name(candidate.node.annotation) != "ClassVar"


def _place(candidate: Resolved) -> str:
    if isinstance(candidate, Definition):
        module = candidate.module
        path = module.name.replace(".", "/") + ("/__init__.py" if module.is_package else ".py")
        return f"{path}:{candidate.binding.line}"
    return "" if isinstance(candidate, Unknown) else candidate.name
