"""Changes a member of one of the engine's objects for the length of a call."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

__all__ = ["overridden"]


@contextmanager
def overridden(owner: object, name: str, value: Any) -> Iterator[None]:
    """Hides a member of one object, class or module behind `value` while the block runs."""
    is_own, previous = name in vars(owner), vars(owner).get(name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if is_own:
            setattr(owner, name, previous)
        else:
            delattr(owner, name)
