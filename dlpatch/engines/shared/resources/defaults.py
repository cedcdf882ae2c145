"""Tells an engine's default from the same number given by the user.

A patch marks the number where the engine fills it in. The mark survives copies and pickling, not arithmetic.
"""

from __future__ import annotations

__all__ = ["as_default", "is_default"]


class _DefaultInt(int):
    pass


class _DefaultFloat(float):
    pass


def as_default(number: float) -> float:
    """Returns an equal number, marked as one that the user did not give."""
    return _DefaultInt(number) if isinstance(number, int) else _DefaultFloat(number)


def is_default(value: object) -> bool:
    """Tells whether the value is None or was marked."""
    return value is None or isinstance(value, _DefaultInt | _DefaultFloat)
