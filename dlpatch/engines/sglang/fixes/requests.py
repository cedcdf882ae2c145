"""Refuses requests in the front end, since an error in the scheduler ends the server."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from contextlib import aclosing
from typing import TYPE_CHECKING, Any, cast

from dlpatch.engines.sglang import fields
from dlpatch.engines.sglang.disaggregation import settings as nodes
from dlpatch.engines.sglang.pack import pack
from dlpatch.engines.shared.requests.fields import unknown_field

if TYPE_CHECKING:
    from sglang.srt.entrypoints.openai.serving_base import OpenAIServingBase
    from sglang.srt.entrypoints.openai.serving_completions import OpenAIServingCompletion
    from sglang.srt.managers.io_struct import EmbeddingReqInput, GenerateReqInput
    from sglang.srt.managers.req import Req
    from sglang.srt.managers.tokenizer_manager import TokenizerManager

_MANAGER = "sglang.srt.managers.tokenizer_manager:TokenizerManager"
_ALL_HONOURED = "SGLang refuses each field that has no effect, and each value that its scheduler cannot take."


@pack.wrap(
    "sglang.srt.entrypoints.openai.serving_base:OpenAIServingBase.handle_request",
    reason="The routes ignore fields that they do not know, and some that they do.",
    remove_when=_ALL_HONOURED,
)
async def check_openai_fields(
    original: Callable[..., Awaitable[Any]], self: OpenAIServingBase, request: Any, raw_request: Any
) -> Any:
    # The other APIs, such as Anthropic's, come through here with a body of another form.
    path = "" if raw_request is None else raw_request.url.path
    known, unread = list(type(request).model_fields), []
    if path.endswith("/v1/chat/completions"):
        known.append("reasoning")  # a validator reads it
    elif path.endswith("/v1/completions"):
        templates = cast("OpenAIServingCompletion", self).template_manager
        unread = ["session_params", *([] if templates.completion_template_name else ["suffix"])]
    else:
        return await original(self, request, raw_request)
    if message := fields.body_refusal(await raw_request.json(), known, unread):
        return self.create_error_response(message)
    return await original(self, request, raw_request)


@pack.wrap(
    f"{_MANAGER}.generate_request",
    reason="Fields of features that are off are ignored, and values of the wrong shape end the scheduler.",
    remove_when=_ALL_HONOURED,
)
async def check_fields(
    original: Callable[..., AsyncGenerator[Any, None]],
    self: TokenizerManager,
    obj: GenerateReqInput | EmbeddingReqInput,
    request: Any = None,
) -> AsyncGenerator[Any, None]:
    from sglang.srt.managers.io_struct import GenerateReqInput

    if isinstance(obj, GenerateReqInput):
        # Before 0.5.23, Ollama's chat route passes all that the tokenizer returns.
        if isinstance(tokens := cast("Any", obj.input_ids), Mapping):
            obj.input_ids = tokens["input_ids"]
        is_native = request is not None and request.url.path.endswith("/generate")
        body = json.loads(await request.body()) if is_native else None
        if message := _refusal(self, obj, body):
            raise ValueError(message)
        for params in _params_of(obj):
            fields.drop_impossible_stops(params, self.model_config.vocab_size)
    async with aclosing(original(self, obj, request)) as responses:
        async for response in responses:
            yield response


def _params_of(obj: GenerateReqInput | EmbeddingReqInput) -> list[dict[str, Any]]:
    return obj.sampling_params if isinstance(obj.sampling_params, list) else [obj.sampling_params or {}]


def _refusal(
    manager: TokenizerManager, obj: GenerateReqInput | EmbeddingReqInput, body: dict[str, Any] | None
) -> str | None:
    """`body` is what a client of the native route sent."""
    import msgspec
    from sglang.srt.managers.io_struct import SessionParams

    if body is not None:
        known = [field.name for field in dataclasses.fields(obj)]
        if message := fields.body_refusal(body, known):
            return message
    if message := fields.request_refusal(obj, reads_media=manager.mm_processor is not None):
        return message
    if message := nodes.request_refusal(obj):
        return message
    if isinstance(obj.session_params, dict):
        session = {field.name: field.type for field in msgspec.structs.fields(SessionParams)}
        prefix = "session_params."
        if message := unknown_field(obj.session_params, session, "SGLang", prefix) or _wrong_type(
            obj.session_params, session, prefix
        ):
            return message
    types = {field.name: field.type for field in msgspec.structs.fields(manager.sampling_params_class)}
    known = [*(types.keys() - fields.INTERNAL_PARAMS), "use_remaining_context"]
    for params in _params_of(obj):
        if message := fields.params_refusal(params, known):
            return message
        if body is not None and (message := _wrong_type(params, types, "sampling_params.")):
            return message
    return None


def _wrong_type(values: dict[str, Any], types: dict[str, Any], prefix: str) -> str | None:
    """The schemas take any object for these fields, so nothing else checks the types within them."""
    import msgspec

    for name in types.keys() & values.keys() - {"watermark"}:
        try:
            msgspec.convert(values[name], types[name] | None)
        except msgspec.ValidationError as error:
            return f"The field `{prefix}{name}` has the wrong type. {error}."
    return None


@pack.wrap(
    f"{_MANAGER}._validate_one_request",
    reason="A prompt that is empty, or that has a token beyond the vocabulary or an embedding of another "
    "width, ends the scheduler.",
    remove_when="SGLang checks the tokens of every prompt.",
)
def check_prompt(
    original: Callable[..., None],
    self: TokenizerManager,
    obj: GenerateReqInput | EmbeddingReqInput,
    input_ids: Any,
    **kwargs: Any,
) -> None:
    config, message = self.model_config, None
    if embeddings := getattr(obj, "input_embeds", None):
        if any(len(row) != config.hidden_size for row in embeddings):
            message = f"Each row of `input_embeds` must have the model's width, {config.hidden_size}."
    # A session's history is part of its prompt, and media have placeholders beyond the vocabulary.
    elif (input_ids or not getattr(obj, "session_params", None)) and not obj.contains_mm_input():
        message = fields.prompt_refusal(input_ids or (), config.vocab_size)
    if message:
        raise ValueError(message)
    original(self, obj, input_ids, **kwargs)


@pack.build(
    "sglang.srt.entrypoints.http_server:app",
    reason="Some routes answer a bad value with status 500, and do not say what was wrong.",
    remove_when="Every route answers a bad value with a 400.",
)
def blame_the_request(original: Any) -> Any:
    from fastapi import Request
    from fastapi.exceptions import RequestValidationError
    from fastapi.responses import JSONResponse
    from sglang.srt.entrypoints.http_server import validate_json_request

    async def check_json(request: Any) -> None:
        await validate_json_request(request)
        body = await request.json() if await request.body() else None
        # A validator reads this field before its type is checked.
        if isinstance(body, dict) and not isinstance(body.get("response_format") or {}, dict):
            message = "`response_format` must be an object."
            raise RequestValidationError([{"type": "value_error", "loc": ("body",), "msg": message}])

    def refuse(request: Any, error: Exception) -> Any:
        # The profiler says by this class that it runs already, or not yet.
        if isinstance(error, RuntimeError) and not request.url.path.endswith("_profile"):
            raise error
        return JSONResponse({"error": {"message": str(error)}}, status_code=400)

    # FastAPI reads the annotation, and cannot look up a name that is imported in a function.
    check_json.__annotations__["request"] = Request
    original.dependency_overrides[validate_json_request] = check_json
    for kind in (ValueError, RuntimeError):
        original.add_exception_handler(kind, refuse)
    return original


@pack.wrap(
    "sglang.srt.managers.scheduler:Req._check_str_based_finish",
    reason="Of two stop strings within one token, it takes the one that is listed first. The answer then "
    "holds the other.",
    remove_when="SGLang takes the stop string that comes first in the text.",
)
def stop_at_first_string(original: Callable[..., bool], self: Req, *args: Any, **kwargs: Any) -> bool:
    has_stopped, stops = original(self, *args, **kwargs), self.sampling_params.stop_strs
    if has_stopped and getattr(self.finished_reason, "matched", None) in stops:
        tail = self.tail_str(*args, **kwargs)
        found = (stop for stop in stops if stop in tail)
        self.finished_reason.matched = min(found, key=tail.find, default=self.finished_reason.matched)
    return has_stopped
