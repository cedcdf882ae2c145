"""Checks a request before it reaches the engine's loop, where any error ends all requests."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from dlpatch.engines.lmdeploy import compat
from dlpatch.engines.lmdeploy.support import SUPPORT
from dlpatch.errors import UnsupportedError

if TYPE_CHECKING:
    from lmdeploy.messages import GenerationConfig, PytorchEngineConfig
    from lmdeploy.serve.openai.protocol import CompletionRequest
    from lmdeploy.tokenizer import Tokenizer

__all__ = [
    "BY_DIFFUSION",
    "WAY_TO_DECODE",
    "config_error",
    "ignored_field_error",
    "token_error",
    "word_error",
]

#: A key of the engine's config. It names the way in which the engine decodes, if that cannot score a prompt.
WAY_TO_DECODE = "dlpatch_way_to_decode"
BY_DIFFUSION = "a diffusion model"

# The engine puts these into tensors of int64.
_COUNTS = (
    "top_k",
    "logprobs",
    "min_new_tokens",
    *(member.name for member in (compat.NGRAM_SIZE, compat.NGRAM_THRESHOLD) if member.exists),
)
# Within these, a penalised logit stays finite in float32.
_LEAST_PENALTY, _GREATEST_PENALTY = 1e-6, 1e6
# The fields by which the proxy moves a cache, and the role that acts on each.
_ROLES = {"with_cache": "Prefill", "preserve_cache": "Prefill", "migration_request": "Decode"}


def token_error(prompt: Sequence[int], config: GenerationConfig | None, vocabulary_size: int) -> str | None:
    """Returns a message if a token id in the prompt or its `GenerationConfig` is invalid."""
    if not len(prompt):
        return "The prompt has no tokens."
    lists = {"stop_token_ids": config.stop_token_ids, "bad_token_ids": config.bad_token_ids} if config else {}
    for name, tokens in {"the prompt": prompt, **lists}.items():
        for token in () if tokens is None else tokens:
            if not hasattr(token, "__index__") or not 0 <= token < vocabulary_size:
                return f"Token id {token!r} in {name} is outside the vocabulary of {vocabulary_size} tokens."
    return None


def word_error(config: GenerationConfig, tokenizer: Tokenizer) -> str | None:
    """Returns a message if a `GenerationConfig` has stop words or bad words that would have no effect."""
    if config.ignore_eos and config.stop_token_ids:
        return (
            "With ignore_eos, lmdeploy would ban the stop tokens instead of stopping. Leave one option out."
        )
    if "" in (config.stop_words or ()):
        return "A stop word must not be empty."
    for word in config.bad_words or ():
        if isinstance(word, str) and not (word and tokenizer.indexes_containing_token(word)):
            return f"The bad word {word!r} is not one token, so lmdeploy would ignore it. Leave it out."
    return None


def config_error(
    prompt: Sequence[int],
    config: GenerationConfig | None,
    vocabulary_size: int,
    engine_config: PytorchEngineConfig,
) -> str | None:
    """Returns a message if the engine would fail on a request, or would ignore a part of it."""
    problem = token_error(prompt, config, vocabulary_size)
    if problem or config is None:
        return problem
    for check in (_value_errors(config), _conflicts(config), _unhonoured_fields(config, engine_config)):
        if problem := next(check, None):
            return problem
    return getattr(config, "dlpatch_word_error", None)


def _value_errors(config: GenerationConfig) -> Iterator[str]:
    for name in (*_COUNTS, "max_new_tokens", "random_seed"):
        value = getattr(config, name)
        if value is None:
            continue
        if not hasattr(value, "__index__"):
            yield f"{name} must be an integer, and is {value!r}."
        if name != "random_seed" and value < 0:
            yield f"{name} must not be negative, and is {value}."
        if name in _COUNTS and value >= 2**63:
            yield f"{name} must be below 2**63, and is {value}."
    penalty = config.repetition_penalty
    if penalty is None or not _LEAST_PENALTY <= penalty <= _GREATEST_PENALTY:
        yield f"repetition_penalty must be from {_LEAST_PENALTY} to {_GREATEST_PENALTY:g}, and is {penalty}."


def _conflicts(config: GenerationConfig) -> Iterator[str]:
    least, most = config.min_new_tokens, config.max_new_tokens
    # A prefill node is asked for only the first token of the answer.
    if least and most is not None and least > most and not config.with_cache:
        yield f"min_new_tokens is {least}, but the answer may have only {most} tokens. Lower it."
    response_format = config.response_format if isinstance(config.response_format, dict) else {}
    kind = response_format.get("type", "text")
    if config.response_format and not response_format:
        yield "response_format must be a dict."
    if kind in ("json_schema", "regex_schema") and response_format.get(kind) in (None, ""):
        yield f"A response_format of the type {kind} needs the key {kind}."
    if config.ignore_eos and kind != "text":
        yield "With ignore_eos, the answer could not end with its response_format. Leave one option out."
    if config.ignore_eos and compat.NGRAM_SIZE.read(config):
        yield "With ignore_eos, a repeated n-gram could not end the answer. Leave one option out."


def _unhonoured_fields(config: GenerationConfig, engine_config: PytorchEngineConfig) -> Iterator[str]:
    for name, role in _ROLES.items():
        if getattr(config, name) and engine_config.role.name != role:
            yield f"{name} is only for an engine whose role is {role}. Leave it out."
    way = vars(engine_config).get(WAY_TO_DECODE)
    if way and (config.output_logits or config.return_ppl or compat.scores_prompt(config)):
        yield f"With {way}, lmdeploy has no logits, logprobs or perplexity for a prompt. Use another engine."
    for option in _by_history(config) if way == BY_DIFFUSION else ():
        yield f"With {way}, lmdeploy draws a block's tokens in any order, and has no {option}. Leave it out."
    wants_logprobs = config.logprobs or compat.scores_prompt(config)
    if wants_logprobs and engine_config.logprobs_mode is None:
        yield "This engine returns no logprobs. Start it with logprobs_mode='raw_logprobs'."
    if config.return_routed_experts and not engine_config.enable_return_routed_experts:
        yield "This engine does not record the experts. Start it with enable_return_routed_experts."
    if config.output_logits and (config.output_logits != "all" or config.max_new_tokens):
        yield "The PyTorch engine returns logits only if max_new_tokens is 0. Leave out output_logits."
    if config.output_last_hidden_state:
        yield "The PyTorch engine returns no hidden states. Leave out output_last_hidden_state."


def _by_history(config: GenerationConfig) -> Iterator[str]:
    """Names the options in use that need tokens to be drawn one after the other."""
    options = {
        "response_format": (config.response_format or {}).get("type", "text") != "text",
        "logprobs": config.logprobs,
        "repetition_penalty": config.repetition_penalty != 1,
        "min_new_tokens": config.min_new_tokens,
        "repetition_ngram_size": compat.NGRAM_SIZE.read(config),
        "logit_bias, presence_penalty, frequency_penalty or logits processor": config.logits_processors,
    }
    return filter(options.get, options)


def ignored_field_error(request: CompletionRequest, ignored_by_release: Sequence[str] = ()) -> str | None:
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


def _check_completion_fields(request: CompletionRequest) -> None:
    if _is_set(request, "echo") and _is_set(request, "logprobs"):
        SUPPORT.require("completions:prompt_logprobs")
    for field in ("logprobs", "echo", "suffix", "n"):
        if _is_set(request, field):
            SUPPORT.require(f"completions:{field}")


def _is_set(request: CompletionRequest, field: str) -> bool:
    value = getattr(request, field, None)
    if field == "logprobs":
        return value is not None  # With 0 it still asks for the chosen token's.
    return (value or 1) > 1 if field == "n" else bool(value)
