"""The kinds of value that an expression can have, as far as the source tells."""

from collections.abc import Iterable
from dataclasses import dataclass

from dlpatch.drift.source.definitions import Definition
from dlpatch.drift.usage.frames import ITEM, Frame

__all__ = [
    "Class",
    "ClassValue",
    "Collection",
    "FunctionValue",
    "Hint",
    "Instance",
    "ModuleValue",
    "Outside",
    "Row",
    "Super",
    "Text",
    "Value",
    "Values",
    "take",
    "texts",
    "union",
]

#: A class is the engine's, or the code's own.
Class = Definition | Frame


@dataclass(frozen=True)
class ModuleValue:
    name: str


@dataclass(frozen=True)
class ClassValue:
    cls: Class
    seam: str = ""  # the name under which the code got it from the engine


@dataclass(frozen=True)
class FunctionValue:
    function: Definition | Frame | None  # None: generated
    seam: str = ""
    is_bound: bool = False
    is_original: bool = False  # it is what a patch is given


@dataclass(frozen=True)
class Instance:
    cls: Class


@dataclass(frozen=True)
class Super:
    """This is `super()` inside a class."""

    cls: Class


@dataclass(frozen=True)
class Collection:
    """A collection is anything that holds items. Only a mapping has keys."""

    items: "Values"
    keys: "Values | None" = None


@dataclass(frozen=True)
class Row:
    """A row is a tuple with a value for each position."""

    columns: "tuple[Values, ...]"


@dataclass(frozen=True)
class Hint:
    """A hint is an annotation such as `list[Request]`, with the values that it describes."""

    values: "Values"


@dataclass(frozen=True)
class Text:
    value: str


@dataclass(frozen=True)
class Outside:
    """This is a name from neither the engine nor the code, such as `builtins.list`."""

    name: str


Value = ModuleValue | ClassValue | FunctionValue | Instance | Super | Collection | Row | Hint | Text | Outside
#: An expression has any one of its values. It has none if nothing is known about it.
Values = tuple[Value, ...]

# A name that is given more values than this is a loop variable over a table, and the rest add little.
_MAX_VALUES = 64


def union(groups: Iterable[Iterable[Value]]) -> Values:
    return tuple(dict.fromkeys(value for group in groups for value in group))[:_MAX_VALUES]


def texts(values: Values) -> list[str]:
    return [value.value for value in values if isinstance(value, Text)]


def take(values: Values, step: int = ITEM) -> Values:
    """Returns what iterating over the values gives, or the part at one position."""
    groups: list[Values] = []
    for value in values:
        if isinstance(value, Collection):
            groups.append(value.items if value.keys is None else value.keys)
        elif isinstance(value, Row):
            groups += value.columns if step == ITEM else value.columns[step : step + 1]
    return union(groups)
