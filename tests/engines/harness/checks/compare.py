"""Compares an engine's answers with those of transformers in float32.

transformers is given the engine's own tokens, so one forward pass checks a whole answer, and a
16-bit run that takes the other side of a near tie is still checked after it.
"""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tests.engines.harness.checks import reference


@dataclass(frozen=True)
class Tolerance:
    median: float  # of the errors of all reported logprobs
    worst: float  # of one logprob, and of how far a chosen token's logit lies below the best


# About twice what transformers itself shows on the tiny models in each dtype. In float32 the tokens must be
# the same, short of a tie in the fourth decimal. int8 stands for W8A8, which rounds the activations.
TOLERANCES = {
    "float32": Tolerance(median=1e-4, worst=1e-3),
    "float16": Tolerance(median=0.008, worst=0.06),
    "bfloat16": Tolerance(median=0.06, worst=0.5),
    "int8": Tolerance(median=0.12, worst=0.9),
}
FLOAT32_TIE = 1e-4
# Through SmolLM2's layers, transformers itself is up to 0.05 off in float16.
DEEP_MODEL_LAYERS, DEEP_FLOAT16_WORST = 30, 0.1
# The logprobs of one or two tokens err together, so their median says no more than their worst.
FEWEST_FOR_A_MEDIAN = 8
# Rounding can send a token to another expert, which moves its logits far more than rounding does.
REROUTED_SHARE = 0.08
# In bfloat16 a 2% error in the attention scale is no larger than rounding, but it has a direction.
WRONG_SCALE = 1.02
LARGEST_SCALE_ERROR = 0.01


def assert_greedy(model, prompt, completion, dtype, images=()):
    """Checks that the tokens, and the logprobs if there are any, are transformers' greedy answer."""
    assert_all_greedy(model, [(prompt, completion)], dtype, images)


def assert_all_greedy(model, answers, dtype, images=()):
    """Checks the same for several (prompt, completion) pairs, whose errors are judged together."""
    shortfalls, errors = [], []
    for prompt, completion in answers:
        assert completion.tokens, f"no tokens in {completion}"
        expected = reference.logprobs(model, prompt, completion.tokens, images=images)
        shortfalls.extend(shortfall(expected, completion.tokens))
        if completion.logprobs is not None:
            errors.extend(logprob_errors(expected, completion))
    assert_best(model, shortfalls, dtype)
    if errors:
        assert_close(model, errors, dtype)


def shortfall(scores, tokens):
    """Returns how far each token's score lies below the best of its row."""
    return scores.max(axis=1) - scores[np.arange(len(tokens)), tokens]


def logprob_errors(expected, completion):
    rows = list(zip(completion.tokens, completion.logprobs, expected, strict=True))
    assert all(token in given for token, given, _ in rows), "a chosen token has no logprob"
    return [value - row[token] for _, given, row in rows for token, value in given.items()]


def margin(dtype):
    """Returns the distance within which two logits may come in either order."""
    return FLOAT32_TIE if dtype == "float32" else TOLERANCES[dtype].worst


def assert_best(model, shortfalls, dtype):
    _assert_within(model, shortfalls, margin(dtype), dtype, "tokens are not transformers' choice")


def assert_close(model, errors, dtype):
    _assert_within(model, errors, TOLERANCES[dtype].worst, dtype, "logprobs are not transformers'")
    median = np.median(np.abs(errors))
    if len(errors) >= FEWEST_FOR_A_MEDIAN:
        assert median <= TOLERANCES[dtype].median, f"the median logprob error is {median:.5f} in {dtype}"


def attention_scale_error(model, answers) -> float:
    """Returns the error in the attention scale that best explains the logprobs, by least squares."""
    errors, effects = [], []
    for prompt, completion in answers:
        right = reference.logprobs(model, prompt, completion.tokens)
        wrong = reference.logprobs(model, prompt, completion.tokens, attention_scale=WRONG_SCALE)
        errors.extend(logprob_errors(right, completion))
        effects.extend(logprob_errors(wrong, completion))
    errors = np.array(errors)
    effects = errors - np.array(effects)
    size = np.hypot(errors, effects)
    usual = size <= np.quantile(size, 1 - REROUTED_SHARE)
    return (WRONG_SCALE - 1) * (errors[usual] @ effects[usual]) / (effects[usual] @ effects[usual])


def assert_attention_scale(model, answers):
    error = attention_scale_error(model, answers)
    assert abs(error) < LARGEST_SCALE_ERROR, f"the logprobs fit an attention scale {error:+.1%} off"


def _assert_within(model, values, bound, dtype, message):
    config, sizes = json.loads((Path(model) / "config.json").read_text()), np.abs(values)
    if dtype == "float16" and config.get("num_hidden_layers", 0) >= DEEP_MODEL_LAYERS:
        bound = DEEP_FLOAT16_WORST
    beyond = np.flatnonzero(~(sizes <= bound))
    has_experts = "num_experts_per_tok" in config
    allowed = np.ceil(REROUTED_SHARE * len(sizes)) if has_experts and dtype != "float32" else 0
    assert len(beyond) <= allowed, (
        f"{len(beyond)} of {len(sizes)} {message} in {dtype}: the first is number {beyond[0]}, "
        f"off by {sizes[beyond[0]]:.4f}; the worst is off by {sizes.max():.4f}, and {bound} is allowed"
    )
