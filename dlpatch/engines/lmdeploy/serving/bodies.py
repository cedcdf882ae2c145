"""Checks the JSON body of a call to the server, before lmdeploy's schema drops what it does not know."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any

from dlpatch.engines.lmdeploy.serving.logits_processors import PENALTIES
from dlpatch.engines.shared.requests.fields import unfit_value, unknown_field

__all__ = ["body_error", "has_media"]

# The endpoints read these from the body, though they are in no schema. A server has one model.
_OUTSIDE_THE_SCHEMA = ("with_cache", "preserve_cache", "migration_request", "model")
# The Responses API has these in its schema, and only logs that it ignores them.
_IGNORED_IN_RESPONSES = ("logit_bias", "max_tool_calls", "top_logprobs", *PENALTIES)
_MEDIA = ("image", "video", "audio", "input_audio", "time_series")
_RANGES = {
    "temperature": (0, 2),
    "top_p": (0, 1),
    "min_p": (0, 1),
    # Every request of a batch pays for the greatest number among them.
    "top_logprobs": (0, 1024),
    "top_logprobs_num": (0, 1024),
} | dict.fromkeys(PENALTIES, (-2, 2))


def body_error(path: str, body: Mapping[str, Any], schema: Collection[str] | None) -> str | None:
    """Returns the message that refuses a body, if any. Without a `schema`, unknown fields are let through."""
    return (
        unfit_value(body)
        or next(_range_errors(body), None)
        or next(_ignored_fields(path, body, schema), None)
    )


def has_media(body: Mapping[str, Any]) -> bool:
    """Tells whether a body that fits its schema holds an image or other media."""
    contents = [each.get("content") for each in body.get("messages") or () if isinstance(each, dict)]
    parts = [part for content in contents if isinstance(content, list) for part in content]
    kinds = [str(part.get("type")) for part in parts if isinstance(part, dict)]
    return body.get("image_data") is not None or any(kind.startswith(_MEDIA) for kind in kinds)


def _range_errors(body: Mapping[str, Any]) -> Iterator[str]:
    for name, (least, most) in _RANGES.items():
        # The schema reports a wrong type, but it takes a number in quotes.
        with suppress(KeyError, TypeError, ValueError):
            value = body[name]
            if not least <= (float(value) if isinstance(value, str) else value) <= most:
                yield f"{name} must be from {least} to {most}, and is {value}."


def _ignored_fields(path: str, body: Mapping[str, Any], schema: Collection[str] | None) -> Iterator[str]:
    if path == "/v1/responses":
        for name in filter(body.get, _IGNORED_IN_RESPONSES):
            yield f"The Responses API would ignore `{name}`. Leave it out, or use the chat endpoint."
    if schema is None:
        return
    # lmdeploy's own client sends its spare arguments as `kwargs`, also when it has none.
    given = {name: value for name, value in body.items() if value != {}}
    if problem := unknown_field(given, [*schema, *_OUTSIDE_THE_SCHEMA], "lmdeploy"):
        yield problem
    if bool(body.get("repetition_ngram_size")) != bool(body.get("repetition_ngram_threshold")):
        yield "repetition_ngram_size and repetition_ngram_threshold work only together. Give both or neither."
    if isinstance(body.get("tool_choice"), dict) and not body.get("tools"):
        yield "tool_choice names a tool, but the request has none. Give it in `tools`."
    if isinstance(prompts := body.get("prompt"), list):
        if not prompts or not all(isinstance(prompt, str) for prompt in prompts):
            yield "The prompt must be a text or a list of texts. Send token ids to /generate."
        if len(prompts) > 1 and body.get("stream"):
            yield "lmdeploy would stream all answers under the index 0. Send one request for each prompt."
    if path == "/pooling" and (body.get("dimensions") is not None or body.get("encoding_format") == "base64"):
        yield "A score is one float. Leave out `dimensions` and `encoding_format`."
