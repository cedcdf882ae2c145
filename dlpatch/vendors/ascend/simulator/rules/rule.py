"""The shape of a rule, and of the call that it judges."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

__all__ = ["A2_A3", "EVERY_CHIP", "ONLY_310P", "Call", "Card", "OpRules", "Release", "Rule", "Source"]

#: The first two numbers of a version of CANN.
Release = tuple[int, int]

A2_A3 = ("A2", "A3")
ONLY_310P = ("310P",)
EVERY_CHIP = (*A2_A3, *ONLY_310P)
_FIRST: Release = (0, 0)
_NEVER: Release = (1000, 0)


@dataclass(frozen=True)
class Card:
    """A chip under one release of CANN."""

    chip: str
    cann: Release

    def __str__(self) -> str:
        return f"{self.chip} with CANN {self.cann[0]}.{self.cann[1]}"


@dataclass(frozen=True)
class Source:
    """The file in which a rule was read."""

    repository: str
    #: A tag, or a commit where the repository has none.
    tag: str
    file: str

    def __str__(self) -> str:
        return f"{self.repository}@{self.tag}:{self.file}"


class Call:
    """One call: its `card`, and each argument under its name in the op's schema.

    A rule reads only shapes, strides, dtypes and host arguments, so the tensors may be on the meta device.
    An argument that the installed torch_npu does not have is None.
    """

    def __init__(self, card: Card, arguments: Mapping[str, Any]) -> None:
        vars(self).update(arguments)
        self.card = card

    def __getattr__(self, name: str) -> Any:
        return None


@dataclass(frozen=True)
class Rule:
    """One check that CANN makes."""

    #: What must hold, as a clause.
    text: str
    holds: Callable[[Call], object]
    source: Source
    chips: tuple[str, ...]
    #: The first release that makes the check, and the first that no longer does.
    since: Release
    before: Release

    def applies_to(self, card: Card) -> bool:
        return card.chip in self.chips and self.since <= card.cann < self.before


@dataclass
class OpRules:
    """The rules of one op. They are asked in order, so a rule may take the earlier ones for granted."""

    #: The name under `torch.ops.npu`, or `aten.NAME` for one of torch's own.
    op: str
    #: The source of each rule that names no other.
    source: Source
    rules: list[Rule] = field(default_factory=list)

    def require(
        self,
        text: str,
        holds: Callable[[Any], object],
        *,
        chips: tuple[str, ...] = EVERY_CHIP,
        since: Release = _FIRST,
        before: Release = _NEVER,
        source: Source | None = None,
    ) -> None:
        """Adds a rule. `holds` takes the `Call`."""
        self.rules.append(Rule(text, holds, source or self.source, chips, since, before))

    def not_built_for(
        self,
        chips: tuple[str, ...],
        *,
        since: Release = _FIRST,
        before: Release = _NEVER,
        source: Source | None = None,
    ) -> None:
        """Adds a rule that refuses every call on those chips."""
        text = f"the op is not built for {' or '.join(chips)}"
        self.require(text, lambda call: False, chips=chips, since=since, before=before, source=source)
