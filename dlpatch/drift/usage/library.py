"""Knows what the standard library's containers, annotations and functions do with their values."""

from collections.abc import Sequence

from dlpatch.drift.usage.values import ClassValue, Collection, Hint, Instance, Row, Values, take, union

__all__ = ["MODULES", "call_function", "call_method", "subscript_annotation"]

#: Only the functions of these modules are known.
MODULES = ("builtins.", "collections.", "copy.", "dataclasses.", "importlib.", "itertools.", "weakref.")

_MAPPINGS = {"dict", "defaultdict", "ordereddict", "mapping", "mutablemapping", "weakvaluedictionary"}
_CONTAINERS = {
    *("list", "set", "frozenset", "deque", "sequence", "mutablesequence", "collection", "abstractset"),
    *("iterable", "iterator", "generator", "asynciterable", "asynciterator", "asyncgenerator", "queue"),
}
# These describe their first argument.
_WRAPPERS = {"annotated", "final", "classvar", "initvar", "awaitable"}
_KEEP_VALUE = {"copy.copy", "copy.deepcopy", "dataclasses.replace", "weakref.proxy"}
_KEEP_ITEMS = {
    *(f"builtins.{name}" for name in ("list", "tuple", "set", "frozenset", "sorted", "reversed", "iter")),
    *("collections.deque", "itertools.islice", "itertools.chain"),
}


def subscript_annotation(generic: str, arguments: Sequence[Values], is_variadic: bool) -> Hint | None:
    """Returns the hint that `generic[arguments]` is, or None if that is no annotation."""
    name = generic.rpartition(".")[2].lower()
    if name in ("optional", "union"):
        return Hint(union(arguments))
    if not arguments:
        return None
    if name in _WRAPPERS:
        return Hint(arguments[0])
    if name in _MAPPINGS:
        return Hint((Collection(arguments[-1], arguments[0]),))
    if name in _CONTAINERS or (name == "tuple" and is_variadic):
        return Hint((Collection(arguments[0]),))
    if name == "tuple":
        return Hint((Row(tuple(arguments)),))
    if name == "type":
        return Hint(tuple(ClassValue(value.cls) for value in arguments[0] if isinstance(value, Instance)))
    return None


def call_function(name: str, arguments: Sequence[Values]) -> Values:
    """Returns the result of a function of the standard library, given its positional arguments."""
    if not arguments:
        return ()
    if name in _KEEP_VALUE or name == "builtins.dict":
        return arguments[0]
    if name in _KEEP_ITEMS:
        return (Collection(union(map(take, arguments))),)
    if name == "builtins.filter":
        return (Collection(take(arguments[-1])),)
    if name in ("builtins.next", "builtins.min", "builtins.max"):
        return take(arguments[0])
    if name == "builtins.enumerate":
        return (Collection((Row(((), take(arguments[0]))),)),)
    if name == "builtins.zip":
        return (Collection((Row(tuple(map(take, arguments))),)),)
    if name == "builtins.type":
        return tuple(ClassValue(value.cls) for value in arguments[0] if isinstance(value, Instance))
    return ()


def call_method(collection: Collection, name: str) -> Values:
    if name in ("get", "get_nowait", "pop", "popleft", "setdefault"):
        return collection.items
    if name == "items":
        return (Collection((Row((collection.keys or (), collection.items)),)),)
    if name in ("keys", "values"):
        return (Collection(collection.items if name == "values" else collection.keys or ()),)
    return (collection,) if name == "copy" else ()
