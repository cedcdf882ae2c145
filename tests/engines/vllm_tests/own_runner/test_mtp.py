"""Speculative decoding with DeepSeek's MTP layer."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from tests.engines.harness.checks import compare, situations
from tests.engines.harness.models.drafters import mtp
from tests.engines.harness.protocol import Request, Sampling
from tests.engines.harness.text import random_prompt
from tests.engines.suite import quantised
from tests.engines.vllm_tests import in_engine
from tests.engines.vllm_tests.driver import metric
from tests.engines.vllm_tests.starts import since, small
from tests.engines.vllm_tests.test_ranks import ask

pytestmark = [pytest.mark.long, since("0.34"), pytest.mark.parametrize("family", ["deepseek_mtp"])]


def arguments():
    return {"speculative_config": {"method": "mtp", "num_speculative_tokens": 2}, "disable_log_stats": False}


@pytest.fixture
def engine(target):
    with_layer, plain = mtp.deepseek()
    options = replace(small(target, "deepseek_v3", engine_arguments=arguments()), model=with_layer)
    running = target.shared(target.offline, options)
    running.model = plain
    return running


def test_drafts_are_accepted_and_rejected(engine, family):
    prompts = [random_prompt(length, "mtp") for length in (1, 20, 45, 200)]
    compare.assert_all_greedy(engine.model, situations.answer(engine, prompts, [40] * 4, 3), engine.dtype)
    assert_some_drafts_were_accepted(engine)


def assert_some_drafts_were_accepted(engine):
    counters = engine.run(in_engine.counters)
    drafted, accepted = (counters[f"vllm:spec_decode_num_{kind}_tokens"] for kind in ("draft", "accepted"))
    assert 0.1 * drafted < accepted < 0.9 * drafted


def test_prefix_hits_preemption_and_the_end_of_the_context(engine, family):
    situations.cached_prefills_in_a_crowd(engine)
    situations.preemption(engine)
    situations.generate(engine, [random_prompt(500, "end")], [12])


def test_penalties_and_grammars_see_the_drafts(engine, family):
    prompt = random_prompt(10, "options")
    requests = [Request(prompt, Sampling(40, presence_penalty=2.0, repetition_penalty=100.0))]
    requests += [Request(prompt, Sampling(30, regex="[a-m]{5} [n-z]{5}")), Request(prompt, Sampling(30))]
    (penalised,), (constrained,), (plain,) = engine.generate(requests)
    assert len(set(penalised.tokens)) == 40
    assert [len(word) for word in constrained.text.split()] == [5, 5]
    compare.assert_greedy(engine.model, prompt, plain, engine.dtype)


def test_data_parallel_ranks_draft_in_step(target, family):
    with_layer, plain = mtp.deepseek()
    flags = [
        "--speculative-config",
        '{"method": "mtp", "num_speculative_tokens": 2}',
        "--enable-expert-parallel",
    ]
    flags += ["--data-parallel-size", "2", "--api-server-count", "1"]
    options = replace(small(target, "deepseek_v3", server_arguments=flags), model=with_layer)
    with target.serve(options) as server, ThreadPoolExecutor(4) as pool:
        answers = [ask(server, 1, length=30, max_tokens=8)]
        answers += pool.map(lambda index: ask(server, int(index == 0), 5 + 7 * index, 30), range(4))
        compare.assert_all_greedy(plain, answers, server.dtype)
        assert all(metric(server.url, "vllm:spec_decode_num_accepted_tokens_total"))


@pytest.mark.parametrize("name", ["modelslim_deepseek", "fp8_deepseek"])
def test_a_quantised_layer_drafts_for_a_quantised_model(target, family, name):
    with target.offline(quantised.options_for(target, name, engine_arguments=arguments())) as engine:
        quantised.assert_answers(engine, name)
        assert_some_drafts_were_accepted(engine)
