"""Refuses requests that would end the engine's loop, or that have a field which the server would ignore."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable
from contextlib import aclosing
from http import HTTPStatus
from typing import TYPE_CHECKING, Any

from dlpatch.engines.lmdeploy import compat
from dlpatch.engines.lmdeploy.pack import pack
from dlpatch.engines.lmdeploy.serving.bodies import has_media
from dlpatch.engines.lmdeploy.serving.failures import Failure
from dlpatch.engines.lmdeploy.serving.logits_processors import PENALTIES, Penalties
from dlpatch.engines.lmdeploy.serving.requests import config_error, ignored_field_error, word_error
from dlpatch.env import logger

if TYPE_CHECKING:
    from lmdeploy.messages import GenerationConfig
    from lmdeploy.pytorch.engine.engine_instance import EngineInstance
    from lmdeploy.serve.core.async_engine import AsyncEngine
    from lmdeploy.serve.openai.protocol import CompletionRequest
    from lmdeploy.tokenizer import Tokenizer

_BAD_VALUES = (
    "An empty prompt, a token id outside the vocabulary or a huge number ends the engine's loop, and several "
    "other values are replaced without an error."
)
_WITHOUT_0_15 = "lmdeploy 0.15 is no longer supported."
_ONLY_TEXT = "This model reads only text. Leave the images and other media out of the request."
_IGNORED = "The server accepts some fields of OpenAI's API and answers as if they were not there."


@pack.wrap(
    "lmdeploy.serve.core.async_engine:AsyncEngine._determine_gen_config",
    versions=">=0.16",
    reason=f"{_BAD_VALUES} Here the server can still answer with a 400. Also, penalties must know where the "
    "prompt ends, and a greedy request loses its repetition penalty.",
    remove_when="lmdeploy checks its requests, and has both penalties.",
)
def check_request_tokens(
    original: Callable[..., Any],
    self: AsyncEngine,
    input_ids: list[int],
    gen_config: GenerationConfig | None = None,
) -> Any:
    config = original(self, input_ids, gen_config)
    if gen_config is not None:
        config.repetition_penalty = gen_config.repetition_penalty
        if gen_config.n > 1:
            raise ValueError(
                "A pipeline gives one sample for each prompt. Leave out n, and repeat the prompt."
            )
        if gen_config.return_ppl:
            raise ValueError(
                "An answer has no field for the perplexity. Leave out return_ppl, and call get_ppl."
            )
    vocabulary_size = getattr(self.hf_cfg.get_text_config(), "vocab_size", None) or 2**63
    if problem := config_error(input_ids, config, vocabulary_size, self.backend_config):
        raise ValueError(problem)
    for processor in config.logits_processors or ():
        if isinstance(processor, Penalties):
            processor.prompt_tokens = len(input_ids)
    return config


@pack.wrap(
    "lmdeploy.pytorch.engine.engine_instance:EngineInstance.async_stream_infer",
    reason=f"{_BAD_VALUES} Every request comes through here, also those for a perplexity or a reward.",
    remove_when="lmdeploy checks its requests.",
)
async def check_engine_tokens(
    original: Callable[..., Any],
    self: EngineInstance,
    session_id: int,
    input_ids: list[int],
    *args: Any,
    **kwargs: Any,
) -> AsyncIterator[Any]:
    from lmdeploy.messages import EngineOutput

    config, engine = args[0] if args else kwargs.get("gen_config"), self.engine
    if problem := config_error(input_ids, config, engine.model_config.vocab_size, engine.engine_config):
        logger.error("Session %s is refused. %s", session_id, problem)
        compat.announce_request(kwargs)
        yield EngineOutput(Failure(problem), [])
        return
    async with aclosing(original(self, session_id, input_ids, *args, **kwargs)) as outputs:
        async for output in outputs:
            yield output


@pack.wrap(
    "lmdeploy.messages:GenerationConfig.convert_stop_bad_words_to_ids",
    order=-1,
    reason="A bad word of several tokens is ignored, and /generate fails on a stop word outside a list.",
    remove_when="lmdeploy bans any text.",
)
def check_words(original: Callable[[Any, Any], None], self: GenerationConfig, tokenizer: Tokenizer) -> None:
    if isinstance(self.stop_words, str):
        self.stop_words = [self.stop_words]
    # `config_error` reports it. An exception from here would hang the pipeline of an older release.
    self.dlpatch_word_error = word_error(self, tokenizer)
    original(self, tokenizer)


@pack.wrap(
    "lmdeploy.serve.openai.endpoints.completions:check_request",
    versions=">=0.16",
    reason=_IGNORED,
    remove_when="The server implements or refuses them.",
)
def refuse_ignored_fields(
    original: Callable[..., str], request: CompletionRequest, *args: Any, **kwargs: Any
) -> str:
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
    "lmdeploy.serve.processors.multimodal:MultimodalProcessor._get_text_prompt_input",
    versions=">=0.16,<0.18",
    reason="A model without a tower answers as if the request had no image.",
    remove_when="lmdeploy 0.17 is no longer supported.",
)
async def refuse_media_for_text_models(
    original: Callable[..., Any], self: Any, prompt: Any, *args: Any, **kwargs: Any
) -> Any:
    if isinstance(prompt, list) and has_media({"messages": prompt}):
        raise ValueError(_ONLY_TEXT)
    return await original(self, prompt, *args, **kwargs)


@pack.wrap(
    "lmdeploy.serve.openai.api_server:check_request",
    versions="<0.16",
    reason=_IGNORED,
    remove_when=_WITHOUT_0_15,
)
def refuse_ignored_fields_and_penalties(original: Callable[[Any], Any], request: Any) -> Any:
    from lmdeploy.serve.openai.api_server import (  # type: ignore[attr-defined, unused-ignore]
        VariableInterface,
        create_error_response,
    )

    if (error := original(request)) is not None:
        return error
    fields = dict(request)
    problem = ignored_field_error(request, (*PENALTIES, "n"))
    for name in ("max_tokens", "max_completion_tokens"):
        if (fields.get(name) or 0) < 0:
            problem = f"{name} must not be negative."
    if has_media(fields) and type(VariableInterface.async_engine).__name__ != "VLAsyncEngine":
        problem = _ONLY_TEXT
    if fields.get("logprobs") and "top_logprobs" in fields:
        # Without one, releases before 0.14 leave out the logprobs of the chosen tokens too.
        request.top_logprobs = request.top_logprobs or 1
    return create_error_response(HTTPStatus.BAD_REQUEST, problem) if problem else None
