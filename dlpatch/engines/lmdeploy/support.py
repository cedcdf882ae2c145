"""Refusing, by name, what the adapter cannot do."""

from __future__ import annotations

from dlpatch.errors import UnsupportedError

__all__ = ["lacking", "refuse"]


def refuse(what: str, remedy: str = "Leave that option out.") -> UnsupportedError:
    return UnsupportedError(f"dlpatch does not support {what} in lmdeploy. {remedy}")


def lacking(op: str) -> UnsupportedError:
    return UnsupportedError(
        f"This model needs {op}, which dlpatch lacks. Choose another model or checkpoint."
    )
