"""Runs prefill/decode disaggregation over TCP, in place of lmdeploy's transports for CUDA."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, cast

from dlpatch.engines.lmdeploy import compat
from dlpatch.engines.lmdeploy.pack import pack

if TYPE_CHECKING:
    from lmdeploy.pytorch.engine.engine import Engine
    from lmdeploy.pytorch.engine.engine_loop import EngineLoop
    from lmdeploy.pytorch.engine.model_agent.agent import BaseModelAgent

    from dlpatch.engines.lmdeploy.disaggregation.connection import TcpConnection

_LOOP = "lmdeploy.pytorch.engine.engine_loop:EngineLoop"
_AGENT = "lmdeploy.pytorch.engine.model_agent:BaseModelAgent"
_STALE_STEPS = (
    "A step that is already queued writes to the blocks of a request that has ended since, "
    "and so into a cache that arrives there."
)
_MARKER = "dlpatch_reached"


@pack.build(
    "lmdeploy.pytorch.disagg.conn.engine_conn:EngineP2PConnection",
    independent="None of its transports is used.",
    reason="lmdeploy moves a cache by RDMA or NVLink, and gives its backends only raw device addresses.",
    remove_when="lmdeploy has a TCP backend for any device.",
)
def tcp_connection(original: Any) -> type:
    from dlpatch.engines.lmdeploy.disaggregation.connection import AwaitedTcpConnection, TcpConnection

    return AwaitedTcpConnection if compat.awaits_handshake() else TcpConnection


@pack.replace(
    f"{_LOOP}._migration_loop_process_ready",
    reason="A failed transfer ends the engine, and the prefill node's token bypasses stop words, max_tokens, "
    "grammars and logprobs.",
    remove_when="lmdeploy has a TCP backend for any device.",
)
async def fetch_caches(self: EngineLoop, migration_ready: list[Any]) -> None:
    from dlpatch.engines.lmdeploy.disaggregation.connection import own_agent

    # The model runs its inputs in order, so no step after this marker writes for the blocks' former owners.
    reached = asyncio.Event()
    own_agent(self.executor).set_forward_inputs({_MARKER: reached})
    await reached.wait()
    for seq in migration_ready:
        await cast("TcpConnection", self.engine_conn).fetch(seq)
        with self.scheduler.seqs_migration_activation([seq]):
            pass
        self.has_runable_event.set()


@pack.wrap(
    f"{_AGENT}._async_step",
    versions=">=0.12",
    reason=_STALE_STEPS,
    remove_when="lmdeploy orders a transfer after the steps before it.",
)
@pack.wrap(
    f"{_AGENT}._async_step_background",
    versions="<0.12",
    reason=_STALE_STEPS,
    remove_when="lmdeploy 0.11 is no longer supported.",
)
async def finish_steps_before_transfer(
    original: Callable[..., Any], self: BaseModelAgent, *args: Any, **kwargs: Any
) -> None:
    if _MARKER in kwargs:
        kwargs[_MARKER].set()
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
    "lmdeploy.pytorch.engine.engine:Engine._on_end_session",
    reason="A finished prefill can be evicted before it is fetched, or else is kept forever; a cancelled "
    "one ends the engine.",
    remove_when="lmdeploy holds a prefill's cache for a limited time.",
)
def hold_prefilled_cache(original: Callable[..., None], self: Engine, reqs: list[Any], **kwargs: Any) -> None:
    connection, held = cast("TcpConnection", self.engine_conn), []
    for session_id in (request.data["session_id"] for request in reqs):
        if (seq := connection.held_sequence(session_id)) is not None:
            held.append((seq, type(seq.state)))
        elif session := self.scheduler.sessions.get(session_id):
            for unfinished in session.sequences.values():
                unfinished.preserve_cache = False
    original(self, reqs, **kwargs)
    for seq, state in held:
        seq.state.to_state(state)
        connection.hold(seq.session_id)


@pack.wrap(
    "lmdeploy.cli.serve:SubCliServe.add_parser_proxy",
    reason="--migration-protocol leaves out TCP, which the engine's enum has.",
    remove_when="The option offers TCP.",
)
def offer_tcp(original: Callable[[], None]) -> None:
    from lmdeploy.cli.serve import SubCliServe

    original()
    option = SubCliServe.subparsers.choices["proxy"]._option_string_actions["--migration-protocol"]
    option.choices = [*option.choices, "TCP"]
