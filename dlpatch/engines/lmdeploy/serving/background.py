"""Runs clean-up that must outlive the request that asks for it."""

import asyncio
from collections.abc import Coroutine
from typing import Any

__all__ = ["in_background"]

# The loop keeps only weak references to its tasks.
_tasks: set[asyncio.Task[None]] = set()


def in_background(work: Coroutine[Any, Any, None]) -> None:
    task = asyncio.create_task(work)
    _tasks.add(task)
    task.add_done_callback(_tasks.discard)
