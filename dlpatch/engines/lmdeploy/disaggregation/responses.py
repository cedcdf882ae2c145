"""Puts the session's id in a prefill node's responses. The proxy names the held cache by that id."""

from __future__ import annotations

from contextvars import ContextVar
from typing import Any

__all__ = ["node", "session_id", "with_session_id"]


class Node:
    """Holds the role of this process's server, which has one engine."""

    is_prefill = False


node = Node()
#: The session that this request's handler opened.
session_id: ContextVar[int | None] = ContextVar("session_id", default=None)


class _SessionId:
    def model_dump(self, **options: Any) -> dict[str, Any]:
        response: dict[str, Any] = super().model_dump(**options)  # type: ignore[misc]
        if node.is_prefill and session_id.get() is not None:
            response["id"] = str(session_id.get())
        return response


def with_session_id(response_class: type) -> type:
    """Returns a subclass whose id is the session's on a prefill node."""
    return type(
        response_class.__name__, (_SessionId, response_class), {"__module__": response_class.__module__}
    )
