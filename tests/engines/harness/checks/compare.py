"""Compares an engine's answers with those of transformers in float32.

`dlpatch.verify.tolerance` defines how close they must be.
"""

import json
import math
import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from dlpatch.verify.tolerance import (
    LARGEST_SCALE_ERROR,
    TOLERANCES,
    WRONG_SCALE,
    fit_scale,
    shortfalls,
    tolerance_for,
)
from tests.engines.harness.checks import reference

# Through SmolLM2's layers, transformers itself is up to 0.05 off in float16. The definition allows three
# times that. The suite does not measure it on each run, and allows twice.
DEEP_MODEL_LAYERS, DEEP_FLOAT16_WORST = 30, 0.1


def assert_greedy(model, prompt, completion, dtype):
    """Checks that the tokens, and the logprobs if there are any, are transformers' greedy answer."""
    assert_all_greedy(model, [(prompt, completion)], dtype)


def assert_all_greedy(model, answers, dtype):
    """Checks the same for several (prompt, completion) pairs, whose errors are judged together."""
    below, errors = [], []
    for prompt, completion in answers:
        assert completion.tokens, f"no tokens in {completion}"
        expected = reference.logprobs(model, prompt, completion.tokens)
        below.extend(shortfall(expected, completion.tokens))
        if completion.logprobs is not None:
            errors.extend(logprob_errors(expected, completion))
    tolerance = by_whole_tokens(_tolerance(model, dtype), len(below))
    if dtype in ("float16", "bfloat16") and _magnifies_rounding(model):
        tolerance = tolerance.widened(_own_errors(model, answers, dtype))
    problem = tolerance.token_problem(below) or (errors and tolerance.logprob_problem(errors))
    assert not problem, f"in {dtype}, {problem}"


def by_whole_tokens(tolerance, tokens):
    """A token that rounding sends to another expert has all its logprobs moved, not a share of them."""
    return replace(tolerance, outliers=math.ceil(tolerance.outliers * tokens) / tokens)


def _magnifies_rounding(model):
    """A state carries an error on, and an indexer turns one into another choice of tokens."""
    return bool(re.search(r'"(index_topk|linear_\w+)"', (Path(model) / "config.json").read_text()))


def _own_errors(model, answers, dtype):
    """Returns the errors of transformers itself in that dtype, in the three best logprobs of each token."""
    errors = []
    for prompt, completion in answers:
        exact, rounded = (
            reference.logprobs(model, prompt, completion.tokens, dtype=each) for each in ("float32", dtype)
        )
        errors.extend(np.take_along_axis(rounded - exact, np.argsort(-exact)[:, :3], 1).flat)
    return errors


def shortfall(scores, tokens):
    """Returns how far each token's score lies below the best of its row."""
    return shortfalls(scores, tokens)


def logprob_errors(expected, completion):
    rows = list(zip(completion.tokens, completion.logprobs, expected, strict=True))
    assert all(token in given for token, given, _ in rows), "a chosen token has no logprob"
    return [value - row[token] for _, given, row in rows for token, value in given.items()]


def margin(dtype):
    """Returns the distance within which two logits may come in either order."""
    return TOLERANCES[dtype].margin


def assert_best(model, shortfalls, dtype):
    problem = _tolerance(model, dtype).token_problem(shortfalls)
    assert not problem, f"in {dtype}, {problem}"


def assert_close(model, errors, dtype):
    problem = _tolerance(model, dtype).logprob_problem(errors)
    assert not problem, f"in {dtype}, {problem}"


def attention_scale_error(model, answers) -> float:
    """Returns the error in the attention scale that best explains the logprobs, by least squares."""
    errors, effects = [], []
    for prompt, completion in answers:
        right = reference.logprobs(model, prompt, completion.tokens)
        wrong = reference.logprobs(model, prompt, completion.tokens, attention_scale=WRONG_SCALE)
        errors.extend(logprob_errors(right, completion))
        effects.extend(logprob_errors(wrong, completion))
    return fit_scale(errors, np.subtract(errors, effects)).error


def assert_attention_scale(model, answers):
    error = attention_scale_error(model, answers)
    assert abs(error) < LARGEST_SCALE_ERROR, f"the logprobs fit an attention scale {error:+.1%} off"


def _tolerance(model, dtype):
    config = json.loads((Path(model) / "config.json").read_text())
    tolerance = tolerance_for(dtype, has_experts="num_experts_per_tok" in config)
    if dtype == "float16" and config.get("num_hidden_layers", 0) >= DEEP_MODEL_LAYERS:
        return replace(tolerance, margin=DEEP_FLOAT16_WORST, worst=DEEP_FLOAT16_WORST)
    return tolerance
