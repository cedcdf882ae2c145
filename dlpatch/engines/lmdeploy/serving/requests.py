"""Checking a request before it reaches the engine's loop, where any error ends all requests."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from dlpatch.engines.lmdeploy.support import SUPPORT
from dlpatch.errors import UnsupportedError

if TYPE_CHECKING:
    from torch import Tensor

__all__ = ["PENALTIES", "LogitBias", "Penalties", "ignored_field_error", "invalid_tokens"]

PENALTIES = ("presence_penalty", "frequency_penalty")


def invalid_tokens(prompt: Sequence[int], config: Any, vocabulary_size: int) -> str | None:
    """What is wrong with the token ids of a prompt and its `GenerationConfig`, if anything."""
    if not len(prompt):
        return "The prompt has no tokens."
    lists = {name: getattr(config, name, None) or () for name in ("stop_token_ids", "bad_token_ids")}
    for name, tokens in {"the prompt": prompt, **lists}.items():
        for token in tokens:
            if not hasattr(token, "__index__") or not 0 <= token < vocabulary_size:
                return f"Token id {token!r} in {name} is outside the vocabulary of {vocabulary_size}."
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


@dataclass
class Penalties:
    """OpenAI's presence and frequency penalties, as a logits processor."""

    presence: float
    frequency: float
    #: The engine pads each row of token ids with this one, at either end, so it is never counted.
    padding: int = 0
    prompt_tokens: int = 0

    def start_after(self, prompt: Sequence[int], padding: int) -> None:
        self.padding = padding
        self.prompt_tokens = sum(token != padding for token in prompt)

    def __call__(self, token_ids: Tensor, logits: Tensor) -> Tensor:
        from dlpatch.engines.shared.sampling import penalise

        answer = [token for token in token_ids.tolist() if token != self.padding][self.prompt_tokens :]
        penalise(logits, (), answer, 1, self.frequency, self.presence)
        return logits


@dataclass
class LogitBias:
    """A logits processor that can be sent to the engine's process."""

    biases: dict[int, float]

    def __call__(self, token_ids: Tensor, logits: Tensor) -> Tensor:
        logits[list(self.biases)] += logits.new_tensor(list(self.biases.values()))
        return logits
