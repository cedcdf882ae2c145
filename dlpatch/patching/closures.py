"""Makes the plain functions that take the place of patched ones.

They are closures, not proxies: `torch.compile` skips a `wrapt.FunctionWrapper`, and pickle refuses it.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import AsyncGenerator, Callable, Generator
from types import FunctionType
from typing import Any, Literal

__all__ = ["Function", "FunctionKind", "forward", "function_kind", "renamed_copy", "wrapped"]

Function = Callable[..., Any]
FunctionKind = Literal["plain", "async", "generator", "async generator"]

# Methods of `functools.cache` objects, which callers reach through the function.
_CACHE_METHODS = ("cache_clear", "cache_info", "cache_parameters")


def function_kind(function: object) -> FunctionKind:
    """Tells whether the function is async, a generator, both or neither."""
    if inspect.isasyncgenfunction(function):
        return "async generator"
    if inspect.iscoroutinefunction(function):
        return "async"
    return "generator" if inspect.isgeneratorfunction(function) else "plain"


def wrapped(wrapper: Function, original: Function, like: object, label: str) -> FunctionType:
    """Returns a function that looks like `like` and calls `wrapper(original, ...)`."""
    function = _copy(_TEMPLATES[function_kind(like)](_original_by_position(wrapper), original), label)
    _copy_metadata(function, like)
    _show_signature(function, like)
    return function


def forward(function: Function, *, like: object, label: str) -> FunctionType:
    """Returns a function that calls `function` and has its signature, but the name and kind of `like`."""
    result = _copy(_TEMPLATES[function_kind(like)](_call, function), label)
    _copy_metadata(result, like)
    _show_signature(result, function)
    return result


def renamed_copy(function: FunctionType, like: object) -> FunctionType:
    """Returns a copy of the function under the name of `like`. The pack's own object keeps its name."""
    result = _copy(function, None)
    result.__dict__.update(function.__dict__)
    result.__annotations__ = function.__annotations__
    result.__doc__ = function.__doc__ or getattr(like, "__doc__", None)
    for name in ("__name__", "__qualname__", "__module__"):
        setattr(result, name, getattr(like, name, getattr(function, name)))
    return result


def _copy_metadata(function: FunctionType, like: Any) -> None:
    functools.update_wrapper(function, like, updated=("__dict__",) if inspect.isroutine(like) else ())
    # torch.compile's markers point at the function that they were set on, and would route around the patch.
    for name in [name for name in vars(function) if name.startswith("_torchdynamo")]:
        delattr(function, name)
    for name in _CACHE_METHODS:
        if hasattr(like, name):
            setattr(function, name, getattr(like, name))


def _show_signature(function: Any, of: Any) -> None:
    function.__wrapped__ = of
    vars(function).pop("__signature__", None)
    # `getfullargspec` reads only `__signature__`. That would keep string annotations from being evaluated.
    if not any(isinstance(hint, str) for hint in getattr(of, "__annotations__", {}).values()):
        with contextlib.suppress(TypeError, ValueError):
            function.__signature__ = inspect.signature(of)


def _copy(function: Any, label: str | None, **code_changes: Any) -> FunctionType:
    # Dynamo counts recompilations by code object, so patched functions must not share one.
    code = function.__code__.replace(co_name=label or function.__code__.co_name, **code_changes)
    result = FunctionType(code, function.__globals__, None, function.__defaults__, function.__closure__)
    result.__kwdefaults__ = function.__kwdefaults__
    return result


def _original_by_position(wrapper: Function) -> Function:
    """Keeps a caller's keyword from colliding with the name of the wrapper's first parameter."""
    if not isinstance(wrapper, FunctionType):
        return wrapper
    code = wrapper.__code__
    if not code.co_argcount or code.co_posonlyargcount:
        return wrapper
    return _copy(wrapper, None, co_posonlyargcount=1)


def _call(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def _plain(wrapper: Function, original: Function) -> Function:
    # The hot path: a partial prepends `original` in C, and passing an empty dict would copy it.
    call = functools.partial(wrapper, original)

    def patched(*args: Any, **kwargs: Any) -> Any:
        return call(*args, **kwargs) if kwargs else call(*args)

    return patched


def _coroutine(wrapper: Function, original: Function) -> Function:
    async def patched(*args: Any, **kwargs: Any) -> Any:
        result = wrapper(original, *args, **kwargs)
        return await result if inspect.isawaitable(result) else result

    return patched


def _generator(wrapper: Function, original: Function) -> Function:
    def patched(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        return (yield from wrapper(original, *args, **kwargs))

    return patched


def _async_generator(wrapper: Function, original: Function) -> Function:
    async def patched(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        inner = wrapper(original, *args, **kwargs)
        # There is no `yield from` for these, so values, errors and closing are passed on by hand.
        step = inner.__anext__()
        while True:
            try:
                item = await step
            except StopAsyncIteration:
                return
            try:
                sent = yield item
            except GeneratorExit:
                await inner.aclose()
                raise
            except BaseException as error:
                step = inner.athrow(error)
            else:
                step = inner.__anext__() if sent is None else inner.asend(sent)

    return patched


_TEMPLATES = {
    "plain": _plain,
    "async": _coroutine,
    "generator": _generator,
    "async generator": _async_generator,
}
