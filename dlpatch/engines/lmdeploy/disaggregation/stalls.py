"""Lets the proxy stop waiting for a node that has stalled. An answer may rightly take hours, so it asks."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable
from typing import TypeVar

from dlpatch.engines.lmdeploy.disaggregation.proxy import NodeError, openai_error

__all__ = ["unless_stalled"]

T = TypeVar("T")

_PAUSE_SECONDS, _SILENT_SECONDS = 4.0, 20.0
# One long step makes a node call itself unhealthy. This is lmdeploy's own limit for an engine's progress.
_UNHEALTHY_SECONDS = 90.0
#: The probe of each node that is under way. All requests share it.
_probes: dict[str, asyncio.Task[bool | None]] = {}


async def unless_stalled(work: Awaitable[T], node_url: str) -> T:
    """Returns the result of `work`. If the node stalls first, it cancels that and raises `NodeError`."""
    task, healthy_at = asyncio.ensure_future(work), time.monotonic()
    try:
        while not (await asyncio.wait([task], timeout=_PAUSE_SECONDS))[0]:
            if node_url not in _probes or _probes[node_url].done():
                _probes[node_url] = asyncio.create_task(_is_healthy(node_url))
            probe = _probes[node_url]
            await asyncio.wait([task, probe], return_when=asyncio.FIRST_COMPLETED)
            if task.done():
                break
            if probe.result():
                healthy_at = time.monotonic()
            elif probe.result() is None or time.monotonic() - healthy_at > _UNHEALTHY_SECONDS:
                raise NodeError(openai_error(f"The node {node_url} did not answer, because it has stalled."))
        return task.result()
    finally:
        task.cancel()


async def _is_healthy(node_url: str) -> bool | None:
    """Returns None if the node is silent."""
    import aiohttp

    try:
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(_SILENT_SECONDS)) as client,
            client.get(f"{node_url}/health") as answer,
        ):
            return bool(answer.status < 500)
    except asyncio.TimeoutError:
        return None
    except aiohttp.ClientError:
        # A node that is shutting down takes no new connection, but may finish its requests.
        return False
