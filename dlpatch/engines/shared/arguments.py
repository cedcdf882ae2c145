"""The form of the table that says what becomes of each of an engine's options."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import MISSING, fields
from typing import Any

__all__ = ["Arguments", "changed_fields"]


class Arguments:
    """Options that have been looked at. Each string lists names, and `no_effect` has them by the reason."""

    def __init__(self, *, no_effect: Mapping[str, str], refused: Iterable[str], working: str) -> None:
        self.reasons = {name: reason for reason, names in no_effect.items() for name in names.split()}
        self.refused = frozenset(refused)
        self.working = frozenset(working.split())
        self.classed = self.reasons.keys() | self.refused | self.working

    def notices(self, given: Iterable[str], spell: Callable[[str], str] = str) -> Iterator[str]:
        """Yields a sentence for each given option that has no effect, or may have none."""
        for name in given:
            if name in self.reasons:
                yield f"`{spell(name)}` has no effect here: {self.reasons[name]}."
            elif name not in self.classed:
                yield (
                    f"`{spell(name)}` is newer than this release of dlpatch, which cannot tell whether it "
                    "works here."
                )


def changed_fields(settings: Any) -> list[str]:
    """Lists the fields of a dataclass that differ from their defaults."""
    names = []
    for field in fields(settings):
        # A field of pydantic's holds its default inside.
        holder: Any = field.default if hasattr(field.default, "default_factory") else field
        default = holder.default_factory() if callable(holder.default_factory) else holder.default
        value = getattr(settings, field.name, None)
        if field.init and value is not None and default is not MISSING and value != default:
            names.append(field.name)
    return names
