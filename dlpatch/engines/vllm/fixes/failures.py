"""Ends a request for which no token could be drawn, and tells its client why."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from dlpatch.engines.shared.requests.failures import MESSAGES, NOT_FINITE
from dlpatch.engines.vllm import compat
from dlpatch.engines.vllm.pack import pack
from dlpatch.env import logger

if TYPE_CHECKING:
    from vllm.outputs import PoolingRequestOutput, RequestOutput
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.engine.output_processor import RequestOutputCollector
    from vllm.v1.outputs import ModelRunnerOutput

_REMOVE_WHEN = "vLLM lets a model runner fail one request, with a message."
_BAD_GRAMMAR = (
    "The grammar of this request's structured output does not compile, or allows no answer. Correct it."
)
_NO_CACHE = "No cache came from the prefill node. The decode node's log says why. Send the request again."


@pack.wrap(
    "vllm.v1.core.sched.scheduler:Scheduler.update_from_output",
    reason="The scheduler takes whatever was sampled from logits that are not finite for a token.",
    remove_when=_REMOVE_WHEN,
)
def end_failed_requests(
    original: Callable[..., dict[int, Any]],
    self: Scheduler,
    scheduler_output: SchedulerOutput,
    model_runner_output: ModelRunnerOutput,
) -> dict[int, Any]:
    failed = _failures(model_runner_output)
    # The scheduler skips the output of a request that has ended during the step.
    ended = [_end(self, request_id, failure) for request_id, failure in failed.items()]
    outputs = original(self, scheduler_output, model_runner_output)
    for client, output in filter(None, ended):
        from vllm.v1.engine import EngineCoreOutputs

        batch = outputs.setdefault(client, EngineCoreOutputs())
        batch.outputs.append(output)
        if (logprobs := compat.PACKED_LOGPROBS.read(batch)) is not None:
            # The front end looks up where each output's rows start. This one has none.
            logprobs.cu_num_generated_tokens.append(len(logprobs.logprobs))
    return outputs


@pack.wrap(
    "vllm.v1.core.sched.scheduler:Scheduler.update_from_output",
    reason="A request whose grammar fails in the engine ends without a reason, and gets status 500.",
    remove_when="vLLM reports such a request as a bad one.",
)
def explain_failed_grammars(
    original: Callable[..., dict[int, Any]], self: Scheduler, *args: Any, **kwargs: Any
) -> dict[int, Any]:
    # The scheduler's only other cause for an error is a cache that did not arrive.
    requests = self.requests.items() if self.connector else ()
    fetching = {name for name, request in requests if request.status.name == "WAITING_FOR_REMOTE_KVS"}
    outputs = original(self, *args, **kwargs)
    for output in (output for client in outputs.values() for output in client.outputs):
        if (
            output.finish_reason is not None
            and output.finish_reason.name == "ERROR"
            and not output.stop_reason
        ):
            output.stop_reason = _NO_CACHE if output.request_id in fetching else _BAD_GRAMMAR
    return outputs


class _FailedGrammar:
    """Accepts no token, so that the scheduler ends its request in the first step."""

    def is_terminated(self) -> bool:
        return True  # vLLM then asks for no mask.

    def accept_tokens(self, request_id: str, tokens: list[int]) -> bool:
        return False


@pack.wrap(
    "vllm.v1.structured_output:StructuredOutputManager._create_grammar",
    versions="<0.26",
    reason="A grammar that passes the front end and does not compile ends the engine.",
    remove_when="Releases before 0.26 leave the support window.",
)
def survive_failed_grammars(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    try:
        return original(*args, **kwargs)
    except Exception:
        logger.exception("A request's grammar does not compile.")
        return _FailedGrammar()


def _failures(output: ModelRunnerOutput) -> dict[str, int]:
    sampled = zip(output.req_ids, output.sampled_token_ids or (), strict=False)
    failed = {request_id: tokens[-1] for request_id, tokens in sampled if tokens and tokens[-1] in MESSAGES}
    for request_id, scores in output.prompt_logprobs_dict.items():
        if scores is not None and scores.logprobs.isnan().any():
            failed[request_id] = NOT_FINITE
    return failed


def _end(scheduler: Scheduler, request_id: str, failure: int) -> tuple[int, Any] | None:
    """Returns the index of the request's client and its last output, or None if it has ended already."""
    from vllm.v1.engine import EngineCoreOutput, FinishReason
    from vllm.v1.request import RequestStatus

    request = scheduler.requests.get(request_id)
    if request is None or request.is_finished():
        return None
    if failure == NOT_FINITE:
        logger.error("Request %s failed. %s", request_id, MESSAGES[failure])
        # Attention spreads a NaN to earlier tokens of its step, so even the prefix must not be used again.
        cache = scheduler.kv_cache_manager
        cache.evict_blocks({block for group in cache.get_block_ids(request_id) for block in group})
    scheduler.finish_requests(request_id, RequestStatus.FINISHED_ERROR)
    last = EngineCoreOutput(request_id, [], finish_reason=FinishReason.ERROR, stop_reason=MESSAGES[failure])
    return request.client_index, last


@pack.wrap(
    "vllm.v1.engine.output_processor:RequestOutputCollector.put",
    reason='The server reports every request that failed as an "Internal server error".',
    remove_when=_REMOVE_WHEN,
)
def report_failed_requests(
    original: Callable[..., None], self: RequestOutputCollector, output: RequestOutput | PoolingRequestOutput
) -> None:
    # Exceptions and the outputs of pooling come this way too.
    answers = getattr(output, "outputs", None)
    for answer in answers if isinstance(answers, list) else ():
        if answer.finish_reason == "error" and answer.stop_reason in (*MESSAGES.values(), _BAD_GRAMMAR):
            from vllm.exceptions import VLLMValidationError

            output = VLLMValidationError(answer.stop_reason)
        elif answer.finish_reason == "error" and answer.stop_reason == _NO_CACHE:
            from dlpatch.engines.vllm.disaggregation.connector import unavailable

            output = unavailable(_NO_CACHE)
    original(self, output)
