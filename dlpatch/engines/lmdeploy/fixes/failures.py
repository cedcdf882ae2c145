"""Ends one request with an error, and lets the others go on. lmdeploy can only end its whole loop.

The worker puts a negative id in place of the token, and the request's own stream turns that into a `Failure`.
"""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager
from typing import TYPE_CHECKING, Any

from dlpatch.engines.lmdeploy import compat
from dlpatch.engines.lmdeploy.pack import pack
from dlpatch.engines.lmdeploy.runner.lengths import counted
from dlpatch.engines.lmdeploy.serving.failures import Failure, failure_in
from dlpatch.engines.shared.requests.failures import MISCOUNTED, mark, set_aside

if TYPE_CHECKING:
    from lmdeploy.messages import ResponseType
    from lmdeploy.pytorch.engine.engine_instance import EngineInstance
    from lmdeploy.pytorch.engine.model_agent.agent import BaseModelAgent, BatchedOutputs

_AGENT = "lmdeploy.pytorch.engine.model_agent:BaseModelAgent"
_TOKEN_0 = (
    "If a row of logits is not finite, or all its tokens are ruled out, the answer goes on with token 0."
)
_FAILS_ALONE = "lmdeploy can end one request with an error."


@pack.wrap(f"{_AGENT}.async_sampling_logits", reason=_TOKEN_0, remove_when=_FAILS_ALONE)
async def find_failed_rows(
    original: Callable[..., Any], self: BaseModelAgent, logits: Any, *args: Any, **kwargs: Any
) -> Any:
    not_finite = set_aside(logits)
    sampled = await original(self, logits, *args, **kwargs)
    # The sampler has applied the requests' options in place.
    self._dlpatch_failed_rows = not_finite, set_aside(logits)
    return sampled


@pack.wrap(f"{_AGENT}._push_output", reason=_TOKEN_0, remove_when=_FAILS_ALONE)
def stop_failed_rows(
    original: Callable[[Any, Any], None], self: BaseModelAgent, output: BatchedOutputs
) -> None:
    if failed := vars(self).pop("_dlpatch_failed_rows", None):
        # The worker keeps the sampled ids for the step that is already queued, so they must stay valid.
        output.next_token_ids = mark(output.next_token_ids, *failed)
        if (lengths := counted.get()) and lengths.miscounted is not None:
            output.next_token_ids = output.next_token_ids.where(~lengths.miscounted, MISCOUNTED)
        output.stopped = output.stopped | (output.next_token_ids < -1)
    original(self, output)


@pack.wrap(
    "lmdeploy.pytorch.engine.engine_instance:EngineInstance.async_stream_infer",
    reason=_TOKEN_0,
    remove_when=_FAILS_ALONE,
)
async def report_failures(
    original: Callable[..., Any],
    self: EngineInstance,
    session_id: int,
    input_ids: list[int],
    *args: Any,
    **kwargs: Any,
) -> AsyncIterator[Any]:
    from lmdeploy.messages import EngineOutput

    config = args[0] if args else kwargs.get("gen_config")
    scores_prompt, failure = compat.scores_prompt(config), None
    async with aclosing(original(self, session_id, input_ids, *args, **kwargs)) as outputs:
        async for output in outputs:
            if failure := failure_in(output, scores_prompt):
                break
            yield output
    if failure:
        # Before 0.15 a session lives on, and its next turn would read the negative id.
        await self.async_end(session_id)
        yield EngineOutput(failure, [])


@pack.wrap(
    "lmdeploy.serve.core.async_engine:AsyncEngine._request_error_from_status",
    versions=">=0.16",
    reason="A client gets one fixed message for every error of the engine.",
    remove_when=_FAILS_ALONE,
)
def explain_failures(original: Callable[[Any], Any], status: ResponseType) -> Any:
    from lmdeploy.serve.core.exceptions import ErrorCode, RequestError

    if not isinstance(status, Failure):
        return original(status)
    return RequestError(ErrorCode.INVALID_REQUEST, status.message)


@asynccontextmanager
async def _raising_failures(run: Any) -> AsyncIterator[AsyncIterator[Any]]:
    problems = []

    async def checked(outputs: AsyncIterator[Any]) -> AsyncIterator[Any]:
        async for output in outputs:
            status = output.status
            if isinstance(status, Failure):
                problems.append(status.message)
            elif status.name == "INPUT_LENGTH_ERROR":
                problems.append("The input is longer than the engine's context. Shorten it.")
            if problems:
                raise ValueError(problems[0])
            yield output

    # `safe_run` cleans up after the error, and then swallows it or raises one of its own.
    try:
        async with run as outputs:
            yield checked(outputs)
    finally:
        if problems:
            raise ValueError(problems[0]) from None


@pack.wrap(
    "lmdeploy.serve.core.async_engine:AsyncEngine.safe_run",
    versions=">=0.12",
    reason="The calls for a perplexity, logits or a reward do not read the status of their request.",
    remove_when="They raise an error for a request that has failed.",
)
def raise_scoring_failures(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    run = original(*args, **kwargs)
    # Only `generate` names an adapter, and it reads the status itself.
    return run if "adapter_name" in kwargs else _raising_failures(run)
