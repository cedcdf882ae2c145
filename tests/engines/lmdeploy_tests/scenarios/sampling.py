"""Sampling options."""

import timeit

import torch

from tests.engines.harness.models import checkpoint
from tests.engines.lmdeploy_tests.driver import driver
from tests.engines.lmdeploy_tests.scenarios.engine import PROMPT, answer, started


def top_k_may_exceed_the_vocabulary():
    with started(checkpoint("qwen2")) as engine:
        drawn = [answer(engine, temperature=1.0, seed=1, top_k=k).tokens for k in (512, 100000)]
        assert drawn[0] == drawn[1]


def the_newest_token_is_penalised():
    """With so low a penalty, a token whose logit is positive wins again at once."""
    with started(checkpoint("qwen2")) as engine:
        first, second = answer(engine, max_tokens=2).tokens
        assert first != second
        rewarded = answer(engine, max_tokens=3, repetition_penalty=0.01).tokens
        assert set(rewarded[1:]) <= {rewarded[0], *PROMPT}, "the newest token was not counted"
        assert driver.repetition_counts_prompt or rewarded == [first] * 3, "the newest token was not counted"


def greedy_sampling_is_faster_than_torchs_argmax():
    from lmdeploy.pytorch.engine.logits_process import FusedLogitsProcessor, SamplingInputs

    logits = torch.randn(4, 150_000, generator=torch.Generator().manual_seed(0))
    logits[0, [7, 9000]] = 10  # Of two equal logits, the first wins.
    sample = FusedLogitsProcessor(SamplingInputs(max_top_k=1)).sampling
    assert sample(logits).tolist() == [7, *logits[1:].argmax(-1).tolist()]

    def seconds(function):
        return min(timeit.repeat(function, number=1, repeat=50))

    # It is about ten times as fast.
    assert 2 * seconds(lambda: sample(logits)) < seconds(lambda: logits.argmax(-1)), "it is no faster"
