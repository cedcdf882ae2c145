"""Makes lmdeploy's proxy report a node's failure and recover from it."""

from __future__ import annotations

import asyncio
import json
import time
from collections.abc import AsyncIterator, Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from dlpatch.engines.lmdeploy.disaggregation.proxy import NodeError, error_in, free_prefill, openai_error
from dlpatch.engines.lmdeploy.disaggregation.stalls import unless_stalled
from dlpatch.engines.lmdeploy.pack import pack

if TYPE_CHECKING:
    from lmdeploy.pytorch.disagg.conn.proxy_conn import PDConnectionPool
    from lmdeploy.pytorch.disagg.messages import PDConnectionMessage
    from lmdeploy.serve.proxy.proxy import NodeManager

_MANAGER = "lmdeploy.serve.proxy.proxy:NodeManager"
_POOL = "lmdeploy.pytorch.disagg.conn.proxy_conn:PDConnectionPool"
_FAILURES = "The proxy passes a node's failure on, and frees what the request held."
_SKIPPED_LINE = (
    "A node's error or death ends the stream with a line that clients skip: the answer looks whole."
)

_failed_handshake: ContextVar[NodeError | None] = ContextVar("failed_handshake", default=None)


def _error_event(line: bytes, node_url: str) -> bytes | None:
    """Returns the event that shows clients the error in a line of a stream, or None if the line has none."""
    error = None if line.startswith(b"data:") else error_in(line, node_url)
    return _event(error) if error else None


def _event(error: dict[str, Any]) -> bytes:
    return f"data: {json.dumps({'error': error})}\n\n".encode()


@pack.wrap(
    "lmdeploy.serve.proxy.proxy:proxy",
    reason="FastAPI would send a node's failure in a shape whose message OpenAI's clients drop. The "
    "route for completions also answers a failed handshake with status 200.",
    remove_when=_FAILURES,
)
def answer_with_openai_errors(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    from fastapi.responses import JSONResponse
    from lmdeploy.serve.proxy.proxy import app

    app.add_exception_handler(
        NodeError, lambda _, failure: JSONResponse({"error": failure.error}, failure.error["code"])
    )
    for route in (route for route in app.routes if route.path == "/v1/completions"):
        route.dependant.call = _raising_failed_handshake(route.dependant.call)
    original(*args, **kwargs)


def _raising_failed_handshake(handle: Callable[..., Any]) -> Callable[..., Any]:
    async def checked(**arguments: Any) -> Any:
        _failed_handshake.set(None)
        response = await handle(**arguments)
        if failure := _failed_handshake.get():
            raise failure
        return response

    return checked


@pack.wrap(
    f"{_MANAGER}.generate",
    reason="A node's error or death becomes an answer with status 200, or a 500 that leaves the counts "
    "wrong, and its stall a hang. A prefill whose token is a stop token fails too.",
    remove_when=_FAILURES,
)
async def report_node_errors(
    original: Callable[..., Any], self: NodeManager, request: dict[str, Any], node_url: str, endpoint: str
) -> Any:
    if request.get("with_cache"):
        # The decode node samples every token, so this one only has to exist.
        request = request | {"ignore_eos": True, "response_format": None}
    start = time.time()
    try:
        answer = await unless_stalled(original(self, request, node_url, endpoint), node_url)
        error = error_in(answer, node_url)
    except NodeError as stall:
        error = stall.error
    if error:
        self.post_call(node_url, start)
        free_prefill(request)
        raise NodeError(error)
    return answer


@pack.wrap(
    f"{_MANAGER}.stream_generate",
    reason=_SKIPPED_LINE,
    remove_when=_FAILURES,
)
async def report_stream_errors(
    original: Callable[..., Any], self: NodeManager, request: dict[str, Any], node_url: str, endpoint: str
) -> AsyncIterator[bytes]:
    has_answered, lines = False, original(self, request, node_url, endpoint)
    try:
        while line := await unless_stalled(anext(lines, None), node_url):
            event = _error_event(line, node_url)
            has_answered |= event is None
            yield event or line
    except NodeError as stall:
        yield _event(stall.error)
    finally:
        if not has_answered:
            free_prefill(request)


@pack.wrap(
    f"{_MANAGER}.forward_raw_request_generate",
    versions=">=0.12.2",
    reason="Under the Hybrid strategy, a node's error or death becomes an answer with status 200.",
    remove_when=_FAILURES,
)
async def report_hybrid_errors(
    original: Callable[..., Any], self: NodeManager, raw_request: Any, node_url: str, endpoint: str
) -> Any:
    start = time.time()
    answer = await original(self, raw_request, node_url, endpoint)
    if error := error_in(answer, node_url):
        # The caller counts the request as finished only if this call returns.
        self.post_call(node_url, start)
        raise NodeError(error)
    return answer


@pack.wrap(
    f"{_MANAGER}.forward_raw_request_stream_generate",
    versions=">=0.12.2",
    reason=_SKIPPED_LINE,
    remove_when=_FAILURES,
)
async def report_hybrid_stream_errors(
    original: Callable[..., Any], self: NodeManager, raw_request: Any, node_url: str, endpoint: str
) -> AsyncIterator[bytes]:
    async for line in original(self, raw_request, node_url, endpoint):
        yield _error_event(line, node_url) or line


@pack.wrap(
    f"{_POOL}.connect",
    reason="Requests that meet during a handshake can wait forever, and a failed one is a bare 500.",
    remove_when="Handshakes of one pair of nodes are serialised.",
)
async def one_handshake_at_a_time(
    original: Callable[..., Any], self: PDConnectionPool, conn_req: PDConnectionMessage
) -> None:
    locks = vars(self).setdefault("_dlpatch_locks", {})
    async with locks.setdefault((conn_req.p_url, conn_req.d_url), asyncio.Lock()):
        try:
            await unless_stalled(unless_stalled(original(self, conn_req), conn_req.p_url), conn_req.d_url)
        except TimeoutError as error:
            message = (
                f"{conn_req.p_url} and {conn_req.d_url} did not connect over {conn_req.protocol.name}. "
                "Their logs say why. Nodes under dlpatch need --migration-protocol TCP."
            )
            _failed_handshake.set(failure := NodeError(openai_error(message)))
            raise failure from error
        except NodeError as stall:
            _failed_handshake.set(stall)
            raise


@pack.wrap(
    f"{_POOL}.dereg_instance",
    reason="The links of a prefill node outlive it, so it gets no new handshake when it is back.",
    remove_when="The proxy drops them as it does a decode node's.",
)
def forget_links(original: Callable[[Any, str], None], self: PDConnectionPool, endpoint: str) -> None:
    original(self, endpoint)
    for table in (self.pool, self.migration_session_shelf):
        for link in [link for link in table if endpoint in link]:
            del table[link]
