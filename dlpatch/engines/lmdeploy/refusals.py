"""Refusing, by name, what the adapter cannot do."""

from __future__ import annotations

from dlpatch import DlpatchError

__all__ = ["Unsupported", "refuse"]


class Unsupported(DlpatchError):
    """An option, model or call that lmdeploy offers and dlpatch does not run."""


def refuse(what: str, remedy: str) -> Unsupported:
    return Unsupported(f"dlpatch does not support {what} in lmdeploy. {remedy}")
