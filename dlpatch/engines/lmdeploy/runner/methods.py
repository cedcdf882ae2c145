"""Changes a method of one of the engine's objects for the length of one step."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

__all__ = ["method_replaced"]


@contextmanager
def method_replaced(owner: object, name: str, method: Callable[..., Any]) -> Iterator[None]:
    """Gives one object another method for the duration of the block."""
    own = vars(owner).get(name)
    setattr(owner, name, method)
    try:
        yield
    finally:
        if own is None:
            delattr(owner, name)
        else:
            setattr(owner, name, own)
