"""Refuses requests that would end the engine's loop, or that have a field which the server would ignore."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable
from contextlib import aclosing
from http import HTTPStatus
from typing import Any

from dlpatch.engines.lmdeploy import compat
from dlpatch.engines.lmdeploy.pack import pack
from dlpatch.engines.lmdeploy.serving.logits_processors import PENALTIES, Penalties
from dlpatch.engines.lmdeploy.serving.requests import ignored_field_error, token_error
from dlpatch.env import logger

_BAD_TOKENS = "An empty prompt, or a token id outside the vocabulary, ends the engine's loop."
_WITHOUT_0_15 = "lmdeploy 0.15 is no longer supported."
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
    if problem := token_error(input_ids, config, getattr(model, "vocab_size", None) or 2**63):
        raise ValueError(problem)
    for processor in config.logits_processors or ():
        if isinstance(processor, Penalties):
            processor.start_after(input_ids, padding=getattr(model, "bos_token_id", None) or 0)
    return config


@pack.wrap(
    "lmdeploy.pytorch.engine.engine_instance:EngineInstance.async_stream_infer",
    versions="<0.16",
    reason=_BAD_TOKENS,
    remove_when=_WITHOUT_0_15,
)
async def check_engine_tokens(
    original: Callable[..., Any], self: Any, session_id: int, input_ids: list[int], *args: Any, **kwargs: Any
) -> AsyncIterator[Any]:
    from lmdeploy.messages import EngineOutput, ResponseType

    config = args[0] if args else kwargs.get("gen_config")
    if problem := token_error(input_ids, config, self.engine.model_config.vocab_size):
        logger.error("Session %s is refused. %s", session_id, problem)
        compat.announce_request(kwargs)
        yield EngineOutput(ResponseType.INTERNAL_ENGINE_ERROR, [])
        return
    async with aclosing(original(self, session_id, input_ids, *args, **kwargs)) as outputs:
        async for output in outputs:
            yield output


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
    remove_when="lmdeploy 0.16 is no longer supported.",
)
def refuse_several_samples(original: Callable[..., str], request: Any, *args: Any, **kwargs: Any) -> str:
    return original(request, *args, **kwargs) or ignored_field_error(request, ["n"]) or ""


@pack.wrap(
    "lmdeploy.serve.openai.api_server:check_request",
    versions="<0.16",
    reason=_IGNORED,
    remove_when=_WITHOUT_0_15,
)
def refuse_ignored_fields_and_penalties(original: Callable[[Any], Any], request: Any) -> Any:
    from lmdeploy.serve.openai.api_server import create_error_response

    error = original(request)
    if error is None and (problem := ignored_field_error(request, (*PENALTIES, "n"))):
        return create_error_response(HTTPStatus.BAD_REQUEST, problem)
    for name in ("max_tokens", "max_completion_tokens"):
        if error is None and (getattr(request, name, None) or 0) < 0:
            return create_error_response(HTTPStatus.BAD_REQUEST, f"{name} must not be negative.")
    return error
