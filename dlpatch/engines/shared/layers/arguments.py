"""Refuses a layer that gets an argument which the adapter does not know, since the kernel would ignore it."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from dlpatch.engines.shared.overrides import overridden
from dlpatch.errors import UnsupportedError

__all__ = ["Constructor", "given_arguments", "refuse_unknown"]

_RECORD = "_dlpatch_unknown_arguments"
_PLAIN = (bool, int, float, str, tuple)


def given_arguments(function: Callable[..., Any], *args: Any, **kwargs: Any) -> dict[str, Any]:
    """Returns those arguments of a call that differ from their defaults, by name.

    The default of whatever goes into `**kwargs` is taken to be None.
    """
    signature = _signature(function)
    given: dict[str, Any] = {}
    for name, value in signature.bind(*args, **kwargs).arguments.items():
        parameter = signature.parameters[name]
        if parameter.kind is parameter.VAR_KEYWORD:
            given |= {key: extra for key, extra in value.items() if extra is not None}
        elif not _is_default(value, parameter.default):
            given[name] = value
    return given


def refuse_unknown(layer: str, arguments: Mapping[str, Any], known: Collection[str] = ()) -> None:
    """Raises `UnsupportedError` for an argument that is not `known` and not None."""
    given = {name: value for name, value in arguments.items() if value is not None}
    if unknown := _describe_unknown(given, known):
        raise _refusal(layer, unknown)


class Constructor:
    """The constructor of an engine's layer, and the names of the arguments that the adapter knows.

    An argument is known if the adapter honours it, refuses it, or has made sure that it cannot change the
    result. `names` may list arguments that only some releases have.
    """

    def __init__(self, layer_class: type, names: str) -> None:
        self.layer_class: Any = layer_class
        self.known = frozenset(names.split())

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Notes the unknown arguments on each instance that is made inside the block."""
        original = self.layer_class.__init__

        @functools.wraps(original)
        def record(layer: Any, *args: Any, **kwargs: Any) -> None:
            original(layer, *args, **kwargs)
            given = given_arguments(original, layer, *args, **kwargs)
            unknown = _describe_unknown(given, {"self", *self.known})
            vars(layer).setdefault(_RECORD, {})[self.layer_class] = unknown

        with overridden(self.layer_class, "__init__", record):
            yield

    def check(self, layer: Any, name: str) -> None:
        """Raises `UnsupportedError` if `layer` is an instance that was given an unknown argument."""
        if not isinstance(layer, self.layer_class):
            return
        label = f"{name} ({self.layer_class.__name__})"
        unknown = vars(layer).get(_RECORD, {}).get(self.layer_class)
        if unknown is None:
            raise UnsupportedError(
                f"dlpatch cannot tell what the layer {label} computes, because it did not see its "
                "constructor run. Choose another model."
            )
        if unknown:
            raise _refusal(label, unknown)


_signature = functools.cache(inspect.signature)


def _is_default(value: Any, default: Any) -> bool:
    # Only plain values are compared, because `==` on a tensor is no truth value.
    return value is default or (
        isinstance(value, _PLAIN) and isinstance(default, _PLAIN) and value == default
    )


def _describe_unknown(arguments: Mapping[str, Any], known: Collection[str]) -> list[str]:
    return [
        f"`{name}={value!r}`" if isinstance(value, _PLAIN) else f"`{name}`"
        for name, value in arguments.items()
        if name not in known
    ]


def _refusal(layer: str, unknown: list[str]) -> UnsupportedError:
    return UnsupportedError(
        f"This model gives the layer {layer} an argument that dlpatch does not know: {', '.join(unknown)}. "
        "The kernel would ignore it, and the answers would be wrong. "
        "Choose another model, or upgrade dlpatch."
    )
