"""Refuses requests in the front end, since an error in the scheduler ends the server."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from typing import Any

from dlpatch.engines.sglang import fields
from dlpatch.engines.sglang.pack import pack

_MANAGER = "sglang.srt.managers.tokenizer_manager:TokenizerManager"
_ALL_HONOURED = "SGLang refuses each field that has no effect, and each value that its scheduler cannot take."


@pack.wrap(
    "sglang.srt.entrypoints.openai.serving_base:OpenAIServingBase.handle_request",
    reason="The routes ignore fields that they do not know, and some that they do.",
    remove_when=_ALL_HONOURED,
)
async def check_openai_fields(
    original: Callable[..., Awaitable[Any]], self: Any, request: Any, raw_request: Any
) -> Any:
    # The other APIs, such as Anthropic's, come through here with a body of another form.
    path = "" if raw_request is None else raw_request.url.path
    known, unread = list(type(request).model_fields), []
    if path.endswith("/v1/chat/completions"):
        known.append("reasoning")  # a validator reads it
    elif path.endswith("/v1/completions"):
        unread = ["session_params", *([] if self.template_manager.completion_template_name else ["suffix"])]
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
    original: Callable[..., AsyncGenerator[Any, None]], self: Any, obj: Any, request: Any = None
) -> AsyncGenerator[Any, None]:
    from sglang.srt.managers.io_struct import GenerateReqInput

    if isinstance(obj, GenerateReqInput):
        is_native = request is not None and request.url.path.endswith("/generate")
        body = json.loads(await request.body()) if is_native else None
        if message := _refusal(self, obj, body):
            raise ValueError(message)
    async with aclosing(original(self, obj, request)) as responses:
        async for response in responses:
            yield response


def _refusal(manager: Any, obj: Any, body: dict[str, Any] | None) -> str | None:
    """`body` is what a client of the native route sent."""
    import msgspec

    if body is not None:
        known = [field.name for field in dataclasses.fields(obj)]
        if message := fields.body_refusal(body, known):
            return message
    if message := fields.request_refusal(obj, reads_media=manager.mm_processor is not None):
        return message
    types = {field.name: field.type for field in msgspec.structs.fields(manager.sampling_params_class)}
    known = [*(types.keys() - fields.INTERNAL_PARAMS), "use_remaining_context"]
    for params in (
        obj.sampling_params if isinstance(obj.sampling_params, list) else [obj.sampling_params or {}]
    ):
        if message := fields.params_refusal(params, known):
            return message
        # Nothing checks the types within this object.
        for name in types.keys() & params.keys() - {"watermark"} if body is not None else ():
            try:
                msgspec.convert(params[name], types[name] | None)
            except msgspec.ValidationError as error:
                return f"The field `sampling_params.{name}` has the wrong type. {error}."
    return None


@pack.wrap(
    f"{_MANAGER}._validate_one_request",
    reason="A prompt that is empty, or that has a token beyond the vocabulary or an embedding of another "
    "width, ends the scheduler.",
    remove_when="SGLang checks the tokens of every prompt.",
)
def check_prompt(original: Callable[..., None], self: Any, obj: Any, input_ids: Any, **kwargs: Any) -> None:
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
