"""Mends faults of the prefill and decode nodes that occur with any transport."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from dlpatch.engines.lmdeploy.disaggregation import responses
from dlpatch.engines.lmdeploy.pack import pack

if TYPE_CHECKING:
    from lmdeploy.pytorch.engine.engine_loop import EngineLoop
    from lmdeploy.pytorch.engine.inputs_maker import InputsMakerAsync
    from lmdeploy.pytorch.model_inputs import ModelInputs
    from lmdeploy.serve.managers.session_manager import SessionManager

_LOOP = "lmdeploy.pytorch.engine.engine_loop:EngineLoop"
_REAL_IDS = "The response of a prefill node names its session."


@pack.replace(
    "lmdeploy.pytorch.engine.mp_engine.base_worker:EngineWorkerBase.p2p_drop_connect",
    versions="<0.12",
    reason="It returns a coroutine, which ends the engine's RPC server when the other node is lost.",
    remove_when="lmdeploy 0.11 is no longer supported.",
)
def drop_link_at_once(self: Any, drop_conn_request: Any) -> Any:
    return self.engine.engine_conn.p2p_drop_connect(drop_conn_request)


@pack.wrap(
    f"{_LOOP}.migration_loop",
    reason="A request cancelled before its transfer leaves the loop's event set, so it never yields again.",
    remove_when="The loop clears its event whenever it wakes.",
)
async def clear_migration_event(original: Callable[[Any], Any], self: EngineLoop) -> None:
    event, wait = self.migration_event, self.migration_event.wait

    async def wait_and_clear() -> None:
        await wait()
        event.clear()

    event.wait = wait_and_clear
    await original(self)


@pack.wrap(
    "lmdeploy.pytorch.engine.inputs_maker:InputsMakerAsync.update_running_seqs",
    versions=">=0.12",
    reason="A prefill node never moves past the first chunk of a long prompt, and computes it forever.",
    remove_when="lmdeploy advances the chunker in every role.",
)
def advance_prefill_chunks(
    original: Callable[..., None], self: InputsMakerAsync, running: list[Any], inputs: ModelInputs | None
) -> None:
    original(self, running, inputs)
    chunker = self.long_context_chunker
    if self.config.role.name == "Prefill" and chunker.enabled() and inputs is not None and inputs.is_chunk:
        chunker.update_step(inputs)


@pack.wrap(
    "lmdeploy.serve.managers.session_manager:SessionManager.get",
    versions=">=0.12",
    reason="The two patches of response ids need the session that the request opened.",
    remove_when=_REAL_IDS,
)
def remember_session(original: Callable[..., Any], self: SessionManager, *args: Any, **kwargs: Any) -> Any:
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
