"""Checks a request before it reaches the engine's loop, where any error ends all requests."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from dlpatch.engines.lmdeploy.support import SUPPORT
from dlpatch.errors import UnsupportedError

__all__ = ["ignored_field_error", "token_error"]


def token_error(prompt: Sequence[int], config: Any, vocabulary_size: int) -> str | None:
    """Returns a message if a token id in the prompt or its `GenerationConfig` is invalid."""
    if not len(prompt):
        return "The prompt has no tokens."
    lists = {name: getattr(config, name, None) or () for name in ("stop_token_ids", "bad_token_ids")}
    for name, tokens in {"the prompt": prompt, **lists}.items():
        for token in tokens:
            if not hasattr(token, "__index__") or not 0 <= token < vocabulary_size:
                return f"Token id {token!r} in {name} is outside the vocabulary of {vocabulary_size} tokens."
    return None


def ignored_field_error(request: Any, ignored_by_release: Sequence[str] = ()) -> str | None:
    """Returns the message that refuses a field which the server would ignore, if the request sets one.

    `ignored_by_release` names the fields that an older release ignores beyond those in the support table.
    """
    try:
        if type(request).__name__ == "CompletionRequest":
            _check_completion_fields(request)
        for field in ignored_by_release:
            if _is_set(request, field):
                SUPPORT.refuse(
                    f"the field `{field}`",
                    "This release would accept it and then ignore it. Leave it out, or upgrade lmdeploy.",
                )
    except UnsupportedError as error:
        return str(error)
    return None


def _check_completion_fields(request: Any) -> None:
    if _is_set(request, "echo") and _is_set(request, "logprobs"):
        SUPPORT.require("completions:prompt_logprobs")
    for field in ("logprobs", "echo", "suffix", "n"):
        if _is_set(request, field):
            SUPPORT.require(f"completions:{field}")


def _is_set(request: Any, field: str) -> bool:
    value = getattr(request, field, None)
    return (value or 1) > 1 if field == "n" else bool(value)
