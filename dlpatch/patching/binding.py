"""Takes an attribute apart into its callable and the way it binds, and puts it together again."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from types import ClassMethodDescriptorType
from typing import Any

from dlpatch.patching.closures import Function

__all__ = ["Binding", "inherited_original", "unbind"]


@dataclass(frozen=True)
class Binding:
    """A binding is the plain function inside an attribute, and the way to make the attribute again."""

    #: Takes `self` or `cls` first, if the attribute gets one.
    function: Function
    #: Makes a function bind as the attribute did, for example with `staticmethod`.
    rebuild: Callable[[Function], Any]
    #: Whether `function` takes `self` or `cls`.
    has_receiver: bool = False
    is_getter: bool = False


def unbind(value: Any, owner: object, name: str) -> Binding | None:
    """Returns the binding of an attribute, or None if it is neither callable nor a property."""
    if not isinstance(owner, type):
        return Binding(value, _itself) if callable(value) else None
    if isinstance(value, staticmethod):
        return Binding(value.__func__, staticmethod)
    if isinstance(value, classmethod):
        return Binding(value.__func__, classmethod, has_receiver=True)
    if isinstance(value, ClassMethodDescriptorType):
        return Binding(value, classmethod, has_receiver=True)
    if isinstance(value, property) and value.fget is not None:
        return Binding(value.fget, value.getter, has_receiver=True, is_getter=True)
    if isinstance(value, functools.cached_property):
        cached = functools.partial(_cached_property, type(value), owner, name)
        return Binding(value.func, cached, has_receiver=True, is_getter=True)
    if isinstance(value, (functools.partialmethod, functools.singledispatchmethod)):
        return Binding(_bound_by(value), _itself, has_receiver=True)
    if inspect.isgetsetdescriptor(value):
        settable = functools.partial(property, fset=value.__set__, fdel=value.__delete__)
        return Binding(value.__get__, settable, has_receiver=True, is_getter=True)
    if not callable(value):
        return None
    if isinstance(value, type):
        return Binding(value, _itself)
    binds = hasattr(type(value), "__get__") and not isinstance(value, functools.partial)
    if binds and not inspect.ismethod(value):
        return Binding(value, _itself, has_receiver=True)
    return Binding(value, staticmethod)


def inherited_original(binding: Binding, owner: type, name: str) -> Function:
    """Returns a function that calls whatever the next base class holds at the time of the call.

    So a patch of the base has effect whenever it is applied, and a mixin keeps its place in the MRO.
    """
    base: Any = super

    def getter(instance: Any) -> Any:
        return getattr(base(owner, instance), name)

    def method(receiver: Any, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(base(owner, receiver), name)(*args, **kwargs)

    def static(*args: Any, **kwargs: Any) -> Any:
        return getattr(base(owner, owner), name)(*args, **kwargs)

    if not inspect.isfunction(inspect.unwrap(binding.function)):
        return binding.function
    return getter if binding.is_getter else method if binding.has_receiver else static


def _itself(function: Function) -> Function:
    return function


def _cached_property(kind: Any, owner: type, name: str, function: Function) -> Any:
    result = kind(function)
    result.__set_name__(owner, name)
    return result


def _bound_by(descriptor: Any) -> Function:
    def method(instance: Any, /, *args: Any, **kwargs: Any) -> Any:
        return descriptor.__get__(instance, type(instance))(*args, **kwargs)

    # Its true signature is unknown, so like a builtin it is not checked.
    method.unchecked = True  # type: ignore[attr-defined]
    return method
