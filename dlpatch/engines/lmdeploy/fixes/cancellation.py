"""Frees the cache of a request whose client leaves before the answer is complete."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing
from typing import Any

from dlpatch.engines.lmdeploy import compat
from dlpatch.engines.lmdeploy.pack import pack
from dlpatch.engines.lmdeploy.serving.background import in_background


async def _end_session(engine: Any, session_id: int) -> None:
    for step in ("instance_async_cancel", "instance_async_end"):
        await engine._collective_rpc_async(step, session_id)


@pack.wrap(
    "lmdeploy.pytorch.engine.mp_engine.base:MPEngineInstance.async_stream_infer",
    versions=">=0.12,!=0.12.3,<0.14",
    reason="A cancelled request keeps its cache forever: the server's clean-up is itself cancelled, or "
    "waits for a start that never comes.",
    remove_when="lmdeploy 0.13 is no longer supported.",
)
async def end_cancelled_session(
    original: Callable[..., Any], self: Any, session_id: int, *args: Any, **kwargs: Any
) -> AsyncIterator[Any]:
    try:
        async with aclosing(original(self, session_id, *args, **kwargs)) as outputs:
            async for output in outputs:
                yield output
    except asyncio.CancelledError:
        # Without its state, the server's own clean-up has nothing to wait for.
        self.session_states.pop(session_id, None)
        compat.forget_pending_cancel(self.engine, session_id)
        in_background(_end_session(self.engine, session_id))
        raise


@pack.wrap(
    "lmdeploy.pytorch.engine.engine_loop:EngineLoop._send_resp",
    versions="<0.12",
    reason="A token that was already on its way overwrites the news of a cancellation, and the request's "
    "stream then waits forever.",
    remove_when="lmdeploy 0.11 is no longer supported.",
)
def keep_cancellation(original: Callable[[Any, Any], None], self: Any, out: Any) -> None:
    if out.resp.type.name != "CANCEL":
        original(self, out)
