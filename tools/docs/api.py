"""Generates the API reference from docstrings and `#:` comments, which griffe reads from the source."""

import ast
import functools
import re
from collections.abc import Iterable
from pathlib import Path

import griffe
from griffe_sphinx import SphinxCommentsExtension

import dlpatch
from tools.docs.markdown import table

__all__ = ["describe", "op_contracts", "patching_api", "vendor_api"]

_PACKAGE = Path(dlpatch.__file__).parent
_CALLED_BY_SYNTAX = ("__init__", "__call__")
_LABELS = {"abstractmethod": "abstract", "classmethod": "class method"}


def patching_api() -> str:
    """Returns the reference of what `import dlpatch` gives."""
    return "\n\n".join(
        [
            *(_section("dlpatch", "api", name) for name in ("apply", "status", "revert")),
            # A pack's attributes are its record of declarations, which only dlpatch reads.
            describe(_module("packs.pack")["Pack"], "## `dlpatch.Pack`", with_attributes=False),
            describe(_module("packs.pack")["Options"], "### Options of a patch"),
            _section("dlpatch", "runtime.report", "Report"),
            describe(_module("runtime.report")["PatchRecord"], "### Records in `Report.patches`"),
            describe(_module("runtime.report")["EngineRecord"], "### Records in `Report.engines`"),
            "## `dlpatch.errors`",
            _errors(),
        ]
    )


def vendor_api() -> str:
    """Returns the reference of what a vendor subclasses or is handed."""
    names = {
        "vendors.interface": ["Vendor"],
        "vendors.portable": ["TritonVendor"],
        "vendors.traits": ["Capabilities", "Requirements"],
        "vendors.device": ["Device"],
        "kernels.limits": ["Limits"],
        "kernels.op": ["Op", "Spec"],
        "kernels.batch": ["Batch"],
        "kernels.graph": ["Graph", "CannotCapture", "refuse_capture"],
    }
    return "\n\n".join(
        _section("dlpatch.kernels.contracts" if name == "Batch" else f"dlpatch.{module}", module, name)
        for module in names
        for name in names[module]
    )


def op_contracts() -> str:
    """Returns the reference of every op contract and its spec."""
    ops, specs = [], []
    for file in sorted(_PACKAGE.glob("kernels/ops/**/[!_]*.py")):
        for each in _module(".".join(file.relative_to(_PACKAGE).with_suffix("").parts)).classes.values():
            if "name" in each.members:
                heading = f"### `{each.name}`, the op `{ast.literal_eval(str(each['name'].value))}`"
                ops.append(describe(each, heading, without=("name", "cases", "tolerance", "comparable")))
            elif not each.name.startswith("_"):
                specs.append(describe(each, f"### `{each.name}`"))
    return "\n\n".join(["## Ops", *ops, "## Specs and base classes", *specs])


def describe(
    subject: griffe.Class | griffe.Function,
    heading: str,
    *,
    with_attributes: bool = True,
    without: Iterable[str] = (),
) -> str:
    """Returns a section on a function, or on a class with its attributes and methods."""
    if isinstance(subject, griffe.Function):
        return _paragraphs(heading, f"```python\n{_signature(subject)}\n```", _docstring(subject))
    bases = [f"`{base}`" for base in subject.bases if not re.match(r"ABC|Generic|TypedDict", str(base))]
    members = [
        member
        for name, member in subject.members.items()
        if (name in _CALLED_BY_SYNTAX or not name.startswith("_")) and name not in without
    ]
    attributes = [_attribute_row(each) for each in members if isinstance(each, griffe.Attribute)]
    methods = [_method_item(each) for each in members if isinstance(each, griffe.Function)]
    return _paragraphs(
        heading,
        _docstring(subject),
        f"It derives from {', '.join(bases)}." if bases else "",
        _table(["Attribute", "Type", "Default", "Meaning"], attributes) if with_attributes else "",
        "\n".join(methods),
    )


@functools.cache
def _module(name: str) -> griffe.Module:
    path = _PACKAGE / f"{name.replace('.', '/')}.py"
    source, lines = path.read_text(encoding="utf-8"), griffe.LinesCollection()
    lines[path] = source.splitlines()
    extensions = griffe.Extensions(SphinxCommentsExtension())
    return griffe.visit(path.stem, path, source, extensions=extensions, lines_collection=lines)


def _section(public_module: str, module: str, name: str) -> str:
    return describe(_module(module)[name], f"## `{public_module}.{name}`")


def _errors() -> str:
    rows = [
        [f"`{error.name}`", ", ".join(f"`{base}`" for base in error.bases), _one_line(error)]
        for error in _module("errors").classes.values()
    ]
    return table(["Error", "Derives from", "Meaning"], rows)


def _attribute_row(attribute: griffe.Attribute) -> list[str]:
    annotation = re.sub(r"^ClassVar\[(.*)\]$", r"\1", str(attribute.annotation or ""))
    # A dataclass's `field(...)` and an assignment in `__init__` are not defaults that a user could pass.
    is_default = "class-attribute" in attribute.labels and not str(attribute.value).startswith("field(")
    default = str(attribute.value or "") if is_default else ""
    return [
        *(f"`{text}`" if text else "" for text in (attribute.name, annotation, default)),
        _one_line(attribute),
    ]


def _method_item(method: griffe.Function) -> str:
    labels = [text for label, text in _LABELS.items() if label in method.labels]
    first = f"- `{_signature(method)}`" + "".join(f" ({label})" for label in labels)
    return f"{first}\n\n  {_one_line(method)}\n" if method.docstring else f"{first}\n"


def _signature(function: griffe.Function) -> str:
    name = function.parent.name if function.parent and function.name == "__init__" else function.name
    text = function.signature(return_type=function.name != "__init__", name=name)
    return re.sub(r"\((self|cls)(, |(?=\)))", "(", text)


def _table(header: list[str], rows: list[list[str]]) -> str:
    """Returns a table without its empty columns, or nothing if it has no rows."""
    columns = [column for column in zip(header, *rows, strict=True) if any(column[1:])]
    if not columns:
        return ""
    kept_header, *kept_rows = zip(*columns, strict=True)
    return table(kept_header, kept_rows)


def _docstring(subject: griffe.Object) -> str:
    return subject.docstring.value if subject.docstring else ""


def _one_line(subject: griffe.Object) -> str:
    return " ".join(_docstring(subject).split())


def _paragraphs(*parts: str) -> str:
    return "\n\n".join(part.strip() for part in parts if part)
