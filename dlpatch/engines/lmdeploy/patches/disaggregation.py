"""Prefill/decode disaggregation: the prefill and decode nodes."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Callable
from typing import Any

from dlpatch.engines.lmdeploy.disaggregation import responses
from dlpatch.engines.lmdeploy.pack import pack

_LOOP = "lmdeploy.pytorch.engine.engine_loop:EngineLoop"
_AGENT = "lmdeploy.pytorch.engine.model_agent:BaseModelAgent"
_STALE_STEPS = (
    "A step that is already queued writes to the blocks of a request that has ended since, "
    "and so into a cache that arrives there."
)
_MARK = "dlpatch_reached"
_REAL_IDS = "The response of a prefill node names its session."


@pack.build(
    "lmdeploy.pytorch.disagg.conn.engine_conn:EngineP2PConnection",
    reason="lmdeploy moves a cache by RDMA or NVLink, and gives its backends only raw device addresses.",
    remove_when="lmdeploy has a TCP backend for any device.",
)
def tcp_connection(original: Any) -> type:
    from dlpatch.engines.lmdeploy.disaggregation.connection import AwaitedTcpConnection, TcpConnection

    return AwaitedTcpConnection if inspect.iscoroutinefunction(original.p2p_initialize) else TcpConnection


@pack.replace(
    "lmdeploy.pytorch.engine.mp_engine.base_worker:EngineWorkerBase.p2p_drop_connect",
    versions="<0.12",
    reason="It returns a coroutine, which ends the engine's RPC server when the other node is lost.",
    remove_when="lmdeploy 0.11 is no longer supported.",
)
def drop_link_at_once(self: Any, drop_conn_request: Any) -> Any:
    return self.engine.engine_conn.p2p_drop_connect(drop_conn_request)


@pack.replace(
    f"{_LOOP}._migration_loop_process_ready",
    reason="A failed transfer ends the engine, and the prefill node's token bypasses stop words, max_tokens, "
    "grammars and logprobs.",
    remove_when="lmdeploy has a TCP backend for any device.",
)
async def fetch_caches(self: Any, migration_ready: list[Any]) -> None:
    # The model takes its inputs in order, so no step after this mark knows the blocks' former owners.
    reached = asyncio.Event()
    self.executor.model_agent.set_forward_inputs({_MARK: reached})
    await reached.wait()
    for seq in migration_ready:
        await self.engine_conn.fetch(seq)
        with self.scheduler.seqs_migration_activation([seq]):
            pass
        self.has_runable_event.set()


@pack.wrap(
    f"{_AGENT}._async_step",
    versions=">=0.12",
    reason=_STALE_STEPS,
    remove_when="lmdeploy orders a transfer after the steps before it.",
)
@pack.wrap(f"{_AGENT}._async_step_background", versions="<0.12", reason=_STALE_STEPS)
async def finish_steps_before_transfer(
    original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any
) -> None:
    if _MARK in kwargs:
        kwargs[_MARK].set()
    else:
        await original(self, *args, **kwargs)


@pack.replace(
    "lmdeploy.pytorch.paging.seq_states.states:MigrationDoneState.activate",
    versions="<0.12",
    reason="A sequence goes from its transfer straight to decoding, even if the transfer failed.",
    remove_when="lmdeploy 0.11 is no longer supported.",
)
def prefill_after_transfer(self: Any) -> None:
    from lmdeploy.pytorch.paging.seq_states.states import WaitingState

    self.to_state(WaitingState)


@pack.wrap(
    f"{_LOOP}.migration_loop",
    reason="A request cancelled before its transfer leaves the loop's event set, so it never yields again.",
    remove_when="The loop clears its event whenever it wakes.",
)
async def clear_migration_event(original: Callable[[Any], Any], self: Any) -> None:
    event, wait = self.migration_event, self.migration_event.wait

    async def wait_and_clear() -> None:
        await wait()
        event.clear()

    event.wait = wait_and_clear
    await original(self)


@pack.wrap(
    "lmdeploy.pytorch.engine.inputs_maker:InputsMakerAsync.update_running_seqs",
    versions=">=0.12",
    reason="A prefill node never moves past the first chunk of a long prompt, and computes it for ever.",
    remove_when="It advances the chunker in every role.",
)
def advance_prefill_chunks(original: Callable[..., None], self: Any, running: list[Any], inputs: Any) -> None:
    original(self, running, inputs)
    chunker = self.long_context_chunker
    if self.config.role.name == "Prefill" and chunker.enabled() and inputs is not None and inputs.is_chunk:
        chunker.update_step(inputs)


@pack.wrap(
    "lmdeploy.pytorch.engine.engine:Engine._on_end_session",
    reason="A finished prefill can be evicted before it is fetched, or else is kept for ever; a cancelled "
    "one ends the engine.",
    remove_when="lmdeploy holds a prefill's cache for a limited time.",
)
def hold_prefilled_cache(original: Callable[..., None], self: Any, reqs: list[Any], **kwargs: Any) -> None:
    held = []
    for session_id in (request.data["session_id"] for request in reqs):
        if (seq := self.engine_conn.held_sequence(session_id)) is not None:
            held.append((seq, type(seq.state)))
        elif session := self.scheduler.sessions.get(session_id):
            for unfinished in session.sequences.values():
                unfinished.preserve_cache = False
    original(self, reqs, **kwargs)
    for seq, state in held:
        seq.state.to_state(state)
        self.engine_conn.hold(seq.session_id)


@pack.wrap(
    "lmdeploy.serve.managers.session_manager:SessionManager.get",
    versions=">=0.12",
    reason="The two patches of response ids need the session that the request opened.",
    remove_when=_REAL_IDS,
)
def note_session(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    session = original(self, *args, **kwargs)
    if session is not None:
        responses.session_id.set(session.session_id)
    return session


@pack.build(
    "lmdeploy.serve.openai.protocol:ChatCompletionResponse",
    versions=">=0.15",
    reason="The proxy calls int() on the id of a prefill's response, 'chatcmpl-...', and answers 500.",
    remove_when=_REAL_IDS,
)
def chat_session_id(original: type) -> type:
    return responses.with_session_id(original)


@pack.build(
    "lmdeploy.serve.openai.protocol:CompletionResponse",
    versions=">=0.12",
    reason="The id of a prefill's response is -1, so its cache is neither found nor freed.",
    remove_when=_REAL_IDS,
)
def completion_session_id(original: type) -> type:
    return responses.with_session_id(original)
