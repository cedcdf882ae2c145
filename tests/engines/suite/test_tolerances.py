"""The comparisons tell an honest 16-bit run from a slightly wrong one. transformers plays both."""

import numpy as np
import pytest

from tests.engines.harness.checks import compare, reference
from tests.engines.harness.models import checkpoint
from tests.engines.harness.protocol import Completion
from tests.engines.harness.text import random_prompt

pytestmark = pytest.mark.long


def scored_answers(model, **options):
    """Returns fixed answers with the logprobs of their own tokens and of the three likeliest."""
    answers = []
    for length in (30, 45, 60, 75):
        prompt, tokens = random_prompt(length, "scale"), random_prompt(32, length)
        rows = zip(tokens, reference.logprobs(model, prompt, tokens, **options), strict=True)
        logprobs = [{int(one): row[one] for one in [token, *np.argsort(row)[-3:]]} for token, row in rows]
        answers.append((prompt, Completion(tokens, "", "length", logprobs)))
    return answers


def errors_of(model, answers):
    rows = [compare.logprob_errors(reference.logprobs(model, p, one.tokens), one) for p, one in answers]
    return np.concatenate(rows)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", ["llama", "qwen3_moe", "deepseek_v3"])
def test_rounding_passes_and_an_attention_scale_off_by_two_percent_fails(name, dtype):
    model = checkpoint(name)
    honest = scored_answers(model, dtype=dtype)
    compare.assert_close(model, errors_of(model, honest), dtype)
    compare.assert_attention_scale(model, honest)
    for scale in (0.98, 1.02):
        with pytest.raises(AssertionError, match="attention scale"):
            compare.assert_attention_scale(model, scored_answers(model, dtype=dtype, attention_scale=scale))


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_outside_bfloat16_the_plain_tolerance_fails_it_too(dtype):
    model = checkpoint("llama")
    wrong = scored_answers(model, dtype=dtype, attention_scale=1.02)
    with pytest.raises(AssertionError, match="logprob"):
        compare.assert_close(model, errors_of(model, wrong), dtype)
