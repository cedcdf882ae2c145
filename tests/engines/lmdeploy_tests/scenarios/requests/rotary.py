"""Rotary embeddings whose angles depend on the length of the sequence."""

from tests.engines.guarantees import scaled_rotary
from tests.engines.guarantees.scaled_rotary import NEW_TOKENS, PROMPTS
from tests.engines.lmdeploy_tests.scenarios.engine import started
from tests.engines.lmdeploy_tests.scenarios.requests.sending import request, together


def assert_each_is_scaled_alone(kind):
    model, expected = scaled_rotary.scaled_checkpoint(kind), scaled_rotary.expected_answers(None, kind)
    with started(model, cache_tokens=1024, chunk_tokens=48, prefix_caching=True) as pipeline:
        for _ in ("with an empty cache", "with the prefixes cached"):
            answers = together(pipeline, *(request(prompt, max_new_tokens=NEW_TOKENS) for prompt in PROMPTS))
            wrong = scaled_rotary.wrong_lengths([answer.tokens for answer in answers], expected)
            assert not wrong, f"the answers to the prompts of {wrong} tokens are not transformers'"


def dynamic_scaling_follows_each_sequence():
    assert_each_is_scaled_alone("dynamic")


def long_rope_follows_each_sequence():
    assert_each_is_scaled_alone("longrope")
