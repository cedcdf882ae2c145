"""Without each of these patches, a decode step waits again, or a grammar falls out of step."""

from dataclasses import replace

import pytest

from tests.engines.harness import text
from tests.engines.harness.checks import sampling, situations, waits
from tests.engines.harness.protocol import Request, Sampling
from tests.engines.harness.running.processes import EngineError
from tests.engines.lmdeploy_tests.driver import async_engine_of, generation_config, outputs
from tests.engines.lmdeploy_tests.switching import each_without, switched_off

pytestmark = [pytest.mark.long, pytest.mark.simulator]

FAILURES = {
    "send_lengths": "runner/batch.py",
    "receive_lengths": "runner/batch.py",
    "download_with_step": "model_agent/agent.py",
    "mask_on_device": "guided_process.py",
    "hold_grammars_back": "logits_process.py",
    "keep_tokens_for_grammars": "no attribute 'query'",
    "advance_grammars": "assert None",
}


def assert_overlaps_with_a_grammar(engine):
    request = Request(text.random_prompt(9, "needed"), waits.samplings(engine.model)["regex"])
    places = waits.assert_one_wait_a_step(engine.observed, lambda: engine.generate([request]))
    assert not [place for place in places if "logits_process" in place], "the sampler waits for its own step"
    sampling.regex(engine)


@each_without(*FAILURES)
def test_each_is_needed(target, without):
    options = situations.small_options(target, "llama", target.dtypes[0], environment=switched_off(without))
    fails = pytest.raises((AssertionError, EngineError), match=FAILURES[without])
    with target.offline(options) as engine, fails:
        assert_overlaps_with_a_grammar(engine)


def test_with_them_all_it_passes(target):
    with target.offline(situations.small_options(target, "llama", target.dtypes[0])) as engine:
        assert_overlaps_with_a_grammar(engine)


def count_ngrams(pipeline):
    import asyncio

    config = replace(
        generation_config(Sampling(waits.TOKENS, stop_token_ids=[31])),
        repetition_ngram_size=3,
        repetition_ngram_threshold=50,
    )
    answer = outputs(async_engine_of(pipeline), text.random_prompt(9, "n-grams"), config)
    asyncio.run_coroutine_threadsafe(answer, pipeline.internal_thread.loop).result()


def test_counting_ngrams_does_not_wait(target):
    with target.offline(situations.small_options(target, "llama", target.dtypes[0])) as engine:
        waits.assert_one_wait_a_step(engine.observed, lambda: engine.run(count_ngrams))
