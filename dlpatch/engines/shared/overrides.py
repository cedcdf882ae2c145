"""Changes a member of one of the engine's objects, or the environment, for the length of a call."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

__all__ = ["overridden", "overridden_variables"]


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


@contextmanager
def overridden_variables(changes: Mapping[str, str | None]) -> Iterator[None]:
    """Sets environment variables while the block runs. None unsets one."""
    before = {name: os.environ.get(name) for name in changes}
    _set_variables(changes)
    try:
        yield
    finally:
        _set_variables(before)


def _set_variables(values: Mapping[str, str | None]) -> None:
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
