"""Defines the `Report` that `apply` and `status` return."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

__all__ = ["EngineRecord", "PatchRecord", "Report", "State"]

State = Literal["applied", "pending", "skipped", "failed"]


@dataclass(frozen=True)
class PatchRecord:
    """A patch record gives the state of one patch of one target."""

    id: str
    target: str
    state: State
    #: Why the patch is in that state.
    detail: str
    #: What would make the patch unnecessary, if its author has said so.
    remove_when: str | None = None


@dataclass(frozen=True)
class EngineRecord:
    """An engine record gives the version of one engine, and says what drives its device."""

    name: str
    #: None: it is not installed, or nothing states its version.
    version: str | None
    #: Which layer drives the device.
    driver: str


@dataclass
class Report:
    """A report describes the vendor, the engines and every patch. Printing it gives a table."""

    patches: list[PatchRecord] = field(default_factory=list)
    #: None: it could not be chosen, and `errors` says why.
    vendor: str | None = None
    #: Why that vendor was chosen.
    vendor_detail: str = ""
    engines: list[EngineRecord] = field(default_factory=list)
    #: The versions of dlpatch, Python and torch, and the vendor's facts.
    versions: dict[str, str] = field(default_factory=dict)
    #: Each has an `op` that did not run on a kernel or in a graph, and the `reason`.
    fallbacks: list[dict[str, str]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    #: The variables of the vendor's libraries. Each has a `name`, a `value`, and `set_by`: dlpatch or user.
    variables: list[dict[str, str]] = field(default_factory=list)
    #: The kinds of kernel from which an op is chosen, in order. Empty: there is no vendor.
    tiers: str = ""

    def to_dict(self) -> dict[str, Any]:
        """Returns the report as data that is ready for JSON."""
        return asdict(self)

    def __str__(self) -> str:
        heading = [
            (
                "vendor",
                f"{self.vendor or 'unknown'}" + (f" ({self.vendor_detail})" if self.vendor_detail else ""),
            ),
            *([("kernels", self.tiers)] if self.tiers else []),
            ("versions", ", ".join(f"{name} {version}" for name, version in self.versions.items())),
            *((e.name, f"{e.version}: {e.driver}" if e.version else e.driver) for e in self.engines),
        ]
        sections = [_table(heading)]
        if self.variables:
            settings = [(each["name"], each["value"], each["set_by"]) for each in self.variables]
            sections.append(_table([("VARIABLE", "VALUE", "SET BY"), *settings]))
        if self.patches:
            rows = [(patch.id, patch.state, patch.target, patch.detail) for patch in self.patches]
            sections.append(_table([("PATCH", "STATE", "TARGET", "DETAIL"), *rows]))
        sections.append("\n".join(self._removal_lines()))
        if self.fallbacks:
            rows_of_two = [(fallback["op"], fallback["reason"]) for fallback in self.fallbacks]
            sections.append(_table([("FALLBACK", "REASON"), *rows_of_two]))
        notes = [*(f"warning: {line}" for line in self.warnings), *(f"error: {line}" for line in self.errors)]
        return "\n\n".join(filter(None, [*sections, "\n".join(notes)]))

    def _removal_lines(self) -> list[str]:
        """Returns a line for each `remove_when`, with the selected patches that share it."""
        ids: dict[str, set[str]] = {}
        for patch in self.patches:
            if patch.remove_when and patch.state != "skipped":
                ids.setdefault(patch.remove_when, set()).add(patch.id)
        return [f"Remove {', '.join(sorted(names))} when: {when}" for when, names in ids.items()]


def _table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)) for row in rows)
    return "\n".join(line.rstrip() for line in lines)
