"""The form of an engine's support table, which feeds its refusals, its tests and the docs.

It imports neither torch nor an engine, and nor may the tables, so that the docs can be made from them.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn

from dlpatch.engines.shared.features import FAMILIES, TITLES
from dlpatch.errors import DeclarationError, UnsupportedError

__all__ = ["INTERFACES", "WORKS", "Absent", "Refused", "Row", "Support", "Works"]

#: A key such as `completions:n` or `mistral:prefix_caching` speaks for one interface or one family.
INTERFACES = ("offline", "server", "chat", "completions")


@dataclass(frozen=True, kw_only=True)
class Row:
    #: Needed only for a feature that is not in `features.TITLES`.
    title: str = ""


@dataclass(frozen=True)
class Works(Row):
    """The feature works, within the limits that `note` states."""

    note: str = ""


@dataclass(frozen=True)
class Absent(Row):
    """The engine has no way to ask for the feature, on any device."""

    why: str


@dataclass(frozen=True)
class Refused(Row):
    """Asking for the feature is an error. `why` and `remedy` are whole sentences."""

    why: str
    remedy: str = ""
    #: The engine's settings that switch the feature on. `Support.check_settings` looks at them.
    settings: tuple[str, ...] = ()
    #: Arguments of the engine's offline API that ask for the feature. The tests expect the refusal from them.
    example: Mapping[str, Any] = field(default_factory=dict)


WORKS = Works()


class Support:
    """What works in one engine and what is refused. To lift a refusal, change its row."""

    def __init__(self, engine: str, rows: Mapping[str, Works | Absent | Refused]) -> None:
        self.engine = engine
        self.rows = dict(rows)
        if missing := [key for key in TITLES if key not in rows]:
            raise DeclarationError(f"The support table of {engine} has no row for {', '.join(missing)}.")
        for key, row in rows.items():
            scope, _, feature = key.rpartition(":")
            if scope not in ("", *INTERFACES, *FAMILIES) or not (row.title or feature in TITLES):
                raise DeclarationError(f"The row {key} of {engine} has an unknown scope, or needs a title.")

    def title(self, key: str) -> str:
        return self.rows[key].title or TITLES[key.rpartition(":")[2]]

    def row(self, feature: str, scope: str = "") -> Works | Absent | Refused:
        """Returns the narrowest row that speaks for the feature in an interface or a family."""
        scopes = [scope, "server"] if scope in ("chat", "completions") else [scope]
        keys = [*(f"{name}:{feature}" for name in scopes), feature]
        return self.rows[next((key for key in keys if key in self.rows), feature)]

    def refused(self) -> dict[str, Refused]:
        return {key: row for key, row in self.rows.items() if isinstance(row, Refused)}

    def refused_settings(self) -> set[str]:
        return {name for row in self.refused().values() for name in row.settings}

    def refusal(self, key: str, remedy: str = "") -> str | None:
        """Returns the message that refuses the feature, or None if its row does not refuse it."""
        row = self.rows[key]
        if not isinstance(row, Refused):
            return None
        first = f"dlpatch does not support this feature of {self.engine}: {self.title(key)}."
        return " ".join(filter(None, [first, row.why, row.remedy or remedy]))

    def require(self, key: str, remedy: str = "") -> None:
        """Raises `UnsupportedError` if the table refuses the feature. `remedy` serves a row without one."""
        if message := self.refusal(key, remedy):
            raise UnsupportedError(message)

    def check_settings(self, is_set: Callable[[str], object], spell: Callable[[str], str] = str) -> None:
        """Raises `UnsupportedError` if a setting of a refused feature is set. `spell` names it for users."""
        for key, row in self.refused().items():
            for setting in filter(is_set, row.settings):
                self.require(key, f"Leave out `{spell(setting)}`.")

    def refuse(self, what: str, remedy: str = "") -> NoReturn:
        """Refuses a value or a combination, such as a dtype that the vendor lacks. It is no feature."""
        raise UnsupportedError(f"dlpatch does not support {what} in {self.engine}. {remedy}".rstrip())

    def refuse_op(self, op: str, layer: str = "") -> NoReturn:
        """Refuses a model that needs an op which dlpatch lacks."""
        raise UnsupportedError(
            f"This model needs {op}{f' in {layer}' if layer else ''}, for which dlpatch has no op. "
            "Choose another model or checkpoint."
        )
