"""Model overrides in an engine's registry."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

__all__ = ["undo_for"]


def undo_for(models: dict[str, Any], architecture: str) -> Callable[[], None]:
    """Returns a function that gives the architecture its present entry back. Call it before registering."""
    # Not `models.get`, because a subclass may import the class when it is looked up.
    previous = dict.get(models, architecture)

    def undo() -> None:
        models.pop(architecture, None)
        if previous is not None:
            models[architecture] = previous

    return undo
