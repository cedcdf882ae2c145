"""Turns a node's failure into an OpenAI error, and frees the cache of a request that has failed."""

from __future__ import annotations

import asyncio
import json
from contextlib import suppress
from http import HTTPStatus
from typing import Any

from dlpatch.engines.lmdeploy.serving.background import in_background

__all__ = ["NodeError", "error_in", "free_prefill", "openai_error"]

_FREE_SECONDS = 10


class NodeError(Exception):
    """Ends a request to the proxy with this OpenAI error."""

    def __init__(self, error: dict[str, Any]) -> None:
        super().__init__(error["message"])
        self.error = error


def openai_error(
    message: str, status: int = HTTPStatus.BAD_GATEWAY, kind: str = "server_error"
) -> dict[str, Any]:
    return {"message": message, "type": kind, "code": int(status)}


def error_in(answer: str | bytes, node_url: str) -> dict[str, Any] | None:
    """Returns the OpenAI error for a node's answer, or None if the answer is a completion."""
    try:
        body = dict(json.loads(answer))
    except (TypeError, ValueError):
        body = {}
    if "choices" in body:
        return None
    error = body["error"] if isinstance(body.get("error"), dict) else body
    status = error["code"] if error.get("code") in range(400, 600) else HTTPStatus.BAD_GATEWAY
    message = error.get("message") or f"The node {node_url} did not answer."
    return openai_error(message, status, error.get("type", "server_error"))


def free_prefill(request: dict[str, Any]) -> None:
    """Asks the prefill node, in the background, to free a cache that the decode node may not have fetched."""
    migration = request.get("migration_request")
    if migration and not migration["is_dummy_prefill"]:
        in_background(_free(migration["remote_engine_id"], migration["remote_session_id"]))


async def _free(node_url: str, session: int) -> None:
    import aiohttp

    body = {"remote_engine_id": node_url, "remote_session_id": session}
    # A node that misses this frees the cache by itself, later.
    with suppress(aiohttp.ClientError, asyncio.TimeoutError):
        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(_FREE_SECONDS)) as client:
            await client.post(f"{node_url}/distserve/free_cache", json=body)
