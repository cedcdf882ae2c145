"""Requests that would end the engine's loop, or be answered as if a field were not there."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable
from contextlib import aclosing
from http import HTTPStatus
from typing import Any

from dlpatch.engines.lmdeploy.pack import pack
from dlpatch.engines.lmdeploy.serving.requests import (
    PENALTIES,
    LogitBias,
    Penalties,
    ignored_field_error,
    invalid_tokens,
)
from dlpatch.env import logger

_BAD_TOKENS = "An empty prompt, or a token id outside the vocabulary, ends the engine's loop."
_LOCAL = "Its result is a local function, which cannot be sent to the engine's process (error 500)."
_IGNORED = "The server accepts some fields of OpenAI's API and answers as if they were not there."


@pack.wrap(
    "lmdeploy.serve.core.async_engine:AsyncEngine._determine_gen_config",
    versions=">=0.16",
    reason=f"{_BAD_TOKENS} Also, penalties must know where the prompt ends.",
    remove_when="lmdeploy checks token ids, and has both penalties.",
)
def check_request_tokens(
    original: Callable[..., Any], self: Any, input_ids: list[int], *args: Any, **kwargs: Any
) -> Any:
    config, model = original(self, input_ids, *args, **kwargs), self.hf_cfg.get_text_config()
    if problem := invalid_tokens(input_ids, config, getattr(model, "vocab_size", None) or 2**63):
        raise ValueError(problem)
    for processor in config.logits_processors or ():
        if isinstance(processor, Penalties):
            processor.start_after(input_ids, padding=getattr(model, "bos_token_id", None) or 0)
    return config


@pack.wrap(
    "lmdeploy.pytorch.engine.engine_instance:EngineInstance.async_stream_infer",
    versions="<0.16",
    reason=_BAD_TOKENS,
)
async def check_engine_tokens(
    original: Callable[..., Any], self: Any, session_id: int, input_ids: list[int], *args: Any, **kwargs: Any
) -> AsyncIterator[Any]:
    from lmdeploy.messages import EngineOutput, ResponseType

    config = args[0] if args else kwargs.get("gen_config")
    if problem := invalid_tokens(input_ids, config, self.engine.model_config.vocab_size):
        logger.error("session %s is refused: %s", session_id, problem)
        if announce := kwargs.get("notify_add_msg_func"):
            announce()
        yield EngineOutput(ResponseType.INTERNAL_ENGINE_ERROR, [])
        return
    async with aclosing(original(self, session_id, input_ids, *args, **kwargs)) as outputs:
        async for output in outputs:
            yield output


@pack.wrap(
    "lmdeploy.pytorch.engine.logits_process:_torch_topk",
    reason="A top_k or logprobs above the size of the vocabulary ends the engine's loop.",
    remove_when="lmdeploy bounds them.",
)
def top_k_within_vocabulary(
    original: Callable[..., Any], x: Any, k: int, dim: int = -1, *args: Any, **kwargs: Any
) -> Any:
    return original(x, min(k, x.shape[dim]), dim, *args, **kwargs)


@pack.wrap(
    "lmdeploy.serve.core.generation_config:build_generation_config",
    versions=">=0.16",
    reason="The server ignores presence_penalty and frequency_penalty.",
    remove_when="lmdeploy has both penalties.",
)
def apply_penalties(original: Callable[..., Any], request: Any, *args: Any, **kwargs: Any) -> Any:
    config = original(request, *args, **kwargs)
    presence, frequency = (getattr(request, name, None) or 0.0 for name in PENALTIES)
    if presence or frequency:
        config.logits_processors = [*(config.logits_processors or ()), Penalties(presence, frequency)]
    return config


@pack.wrap(
    "lmdeploy.serve.openai.endpoints.completions:check_request",
    versions=">=0.16",
    reason=_IGNORED,
    remove_when="The server implements or refuses them.",
)
def refuse_ignored_fields(original: Callable[..., str], request: Any, *args: Any, **kwargs: Any) -> str:
    return original(request, *args, **kwargs) or ignored_field_error(request) or ""


@pack.wrap(
    "lmdeploy.serve.openai.chat_completions.validation:check_request",
    versions=">=0.16,<0.17",
    reason=_IGNORED,
)
def refuse_several_samples(original: Callable[..., str], request: Any, *args: Any, **kwargs: Any) -> str:
    return original(request, *args, **kwargs) or ignored_field_error(request, ["n"]) or ""


@pack.wrap("lmdeploy.serve.openai.api_server:check_request", versions="<0.16", reason=_IGNORED)
def refuse_ignored_fields_and_penalties(original: Callable[[Any], Any], request: Any) -> Any:
    from lmdeploy.serve.openai.api_server import create_error_response

    error = original(request)
    if error is None and (problem := ignored_field_error(request, (*PENALTIES, "n"))):
        return create_error_response(HTTPStatus.BAD_REQUEST, problem)
    for name in ("max_tokens", "max_completion_tokens"):
        if error is None and (getattr(request, name, None) or 0) < 0:
            return create_error_response(HTTPStatus.BAD_REQUEST, f"{name} must not be negative.")
    return error


@pack.wrap(
    "lmdeploy.serve.openai.chat_completions.logits_processors:logit_bias_logits_processor",
    versions=">=0.16",
    reason=_LOCAL,
    remove_when="Its result pickles.",
)
@pack.wrap("lmdeploy.serve.openai.api_server:logit_bias_logits_processor", versions="<0.16", reason=_LOCAL)
def send_logit_bias(original: Callable[..., Any], *args: Any, **kwargs: Any) -> LogitBias:
    # The original has checked and clamped the biases, and bound them to that function.
    return LogitBias(*original(*args, **kwargs).args)


@pack.wrap(
    "lmdeploy.pytorch.engine.model_agent:BaseModelAgent._get_inputs_from_delta",
    versions=">=0.12.2",
    reason="A step is prepared before the last has ended, so the repetition penalty misses the newest token.",
    remove_when="The generated ids include it.",
)
def penalise_newest_token(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    import torch

    inputs, *_, sampling = prepared = original(self, *args, **kwargs)
    # The penalty does not mind a token that is there twice, but the count of repeated n-grams would.
    if sampling.repetition_penalty is not None and not sampling.max_repetition_ngram_size:
        sampling.generated_ids = torch.cat((sampling.generated_ids, inputs.input_ids.T), 1)
    return prepared
