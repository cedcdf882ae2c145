"""Refuses requests that vLLM would accept, and then fail on or follow only in part."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable
from functools import cache
from typing import TYPE_CHECKING, Any

from dlpatch.engines.vllm import compat, fields
from dlpatch.engines.vllm.pack import OWN_RUNNER, pack

if TYPE_CHECKING:
    from vllm.sampling_params import SamplingParams
    from vllm.v1.engine import EngineCoreRequest
    from vllm.v1.request import Request

# The clients of the other APIs, such as Anthropic's, send many fields that no server of vLLM knows.
_CHECKED_REQUESTS = ("CompletionRequest", "ChatCompletionRequest", "GenerateRequest")
_LOST_ANSWERS: dict[str, Any] = {
    "reason": "Of the `n` answers of /inference/v1/generate, only those that end in the last step are sent.",
    "remove_when": "Releases before 0.29 leave the support window.",
}


@pack.wrap(
    "vllm.v1.engine.input_processor:InputProcessor._validate_model_input",
    versions="<0.33",
    reason="A negative token id ends the engine in the embedding's lookup. vLLM checks for one only from "
    "0.28 on, and up to 0.32 only if it has a tokenizer.",
    remove_when="Releases before 0.33 leave the support window.",
)
def refuse_negative_token_ids(
    original: Callable[..., None], self: Any, prompt_input: Any, *args: Any, **kwargs: Any
) -> None:
    from vllm.exceptions import VLLMValidationError

    if (lowest := min(prompt_input.get("prompt_token_ids") or (), default=0)) < 0:
        raise VLLMValidationError(f"Token id {lowest} is out of vocabulary.")
    original(self, prompt_input, *args, **kwargs)


@pack.wrap(
    "vllm.v1.engine.input_processor:InputProcessor.process_inputs",
    versions=OWN_RUNNER,
    reason="The runner keeps a request's lengths in 32 bits, and a larger `max_tokens` ends the engine.",
    remove_when="vLLM limits `max_tokens` and `min_tokens` to the context on every route.",
)
def limit_lengths(
    original: Callable[..., EngineCoreRequest], self: Any, *args: Any, **kwargs: Any
) -> EngineCoreRequest:
    request = original(self, *args, **kwargs)
    # The request holds its own copy. The answer stays the same, because none outgrows the context.
    if (sampling := request.sampling_params) is not None:
        context = self.model_config.max_model_len
        sampling.max_tokens = min(sampling.max_tokens or context, context)
        sampling.min_tokens = min(sampling.min_tokens, context)
    return request


@pack.wrap(
    "vllm.sampling_params:SamplingParams.update_from_tokenizer",
    versions=f"{OWN_RUNNER},<0.35",
    reason="Bad words with more tokens than the runner's table holds pass the front end, and end the engine.",
    remove_when="Releases before 0.35 leave the support window.",
)
def refuse_long_bad_words(original: Callable[..., None], self: SamplingParams, tokenizer: Any) -> None:
    from vllm import envs
    from vllm.exceptions import VLLMValidationError

    original(self, tokenizer)
    tokens, limit = sum(map(len, self.bad_words_token_ids or ())), envs.VLLM_MAX_BAD_WORDS_TOTAL_TOKENS
    if tokens > limit:
        raise VLLMValidationError(
            f"The bad words have {tokens} tokens in all, and the limit is {limit}. "
            "Shorten them, or start the engine with a larger VLLM_MAX_BAD_WORDS_TOTAL_TOKENS.",
            parameter="bad_words",
        )


@pack.wrap(
    "vllm.entrypoints.serve.utils.api_utils:validate_json_request",
    reason="The server ignores fields that it does not know, and fields of features that are off. It answers "
    "NaN, huge integers and broken text with status 500.",
    remove_when="vLLM refuses each field that has no effect, and each value that its engine cannot take.",
)
async def check_fields(original: Callable[..., Awaitable[None]], raw_request: Any) -> None:
    from vllm.exceptions import VLLMValidationError
    from vllm.sampling_params import SamplingParams

    await original(raw_request)
    parameter = inspect.signature(raw_request.scope["endpoint"]).parameters.get("request")
    if parameter is None or getattr(parameter.annotation, "__name__", "") not in _CHECKED_REQUESTS:
        return
    # FastAPI has parsed the body already. It refuses one that is empty or no object after this call.
    if not await raw_request.body() or not isinstance(body := await raw_request.json(), dict):
        return
    known = parameter.annotation.model_fields
    renders = raw_request.url.path.endswith("/render")
    message = fields.body_refusal(body, known, renders)
    if not message and not renders and not _has_logits_processors(raw_request.app.state):
        message = fields.processor_refusal(body)
    if not message and not renders and not raw_request.app.state.vllm_config.kv_transfer_config:
        message = fields.connector_refusal(body)
    if not message and isinstance(params := body.get("sampling_params"), dict):
        public = [name for name in SamplingParams.__struct_fields__ if not name.startswith("_")]
        message = fields.params_refusal(params, public)
    if message:
        raise VLLMValidationError(message)


def _has_logits_processors(server: Any) -> bool:
    if not compat.has_own_runner():
        return False
    return bool(server.vllm_config.model_config.logits_processors or _installed_logits_processors())


@cache
def _installed_logits_processors() -> object:
    from importlib.metadata import entry_points

    return entry_points(group="vllm.logits_processors")


@pack.wrap(
    "vllm.sampling_params:SamplingParams.verify",
    versions=">=0.27",
    reason="Some of its checks raise a plain ValueError, which the server reports as a bare 500.",
    remove_when="Each check of SamplingParams raises VLLMValidationError.",
)
def blame_the_request(original: Callable[..., None], self: SamplingParams, *args: Any, **kwargs: Any) -> None:
    from vllm.exceptions import VLLMValidationError

    try:
        original(self, *args, **kwargs)
    except ValueError as error:
        raise VLLMValidationError(str(error)) from error


@pack.wrap(
    "vllm.entrypoints.serve.disagg.serving:ServingTokens.serve_tokens", versions="<0.25", **_LOST_ANSWERS
)
@pack.wrap(
    "vllm.entrypoints.scale_out.token_in_token_out.serving:ServingTokens.serve_tokens",
    versions=">=0.25,<0.29",
    **_LOST_ANSWERS,
)
async def wait_for_all_answers(
    original: Callable[..., Awaitable[Any]], self: Any, request: Any, *args: Any, **kwargs: Any
) -> Any:
    from vllm.sampling_params import RequestOutputKind

    if not request.stream:
        request.sampling_params.output_kind = RequestOutputKind.FINAL_ONLY
    return await original(self, request, *args, **kwargs)


@pack.wrap(
    "vllm.v1.core.sched.utils:check_stop",
    reason="With `ignore_eos`, and in older releases with `min_tokens`, a request runs past the end of its "
    "grammar, and fails or breaks the grammar.",
    remove_when="vLLM ends a request whose grammar has ended.",
)
def end_with_the_grammar(original: Callable[..., bool], request: Request, *args: Any, **kwargs: Any) -> bool:
    if original(request, *args, **kwargs):
        return True
    structured = request.structured_output_request
    # The grammar does not apply while the model reasons.
    if structured is None or structured.reasoning_ended is False:
        return False
    if request.output_token_ids[-1] not in request.sampling_params.all_stop_token_ids:
        return False
    request.status = type(request.status).FINISHED_STOPPED
    return True
