"""What the steps with drafts run on, and speculation beside SGLang's other features."""

from dataclasses import replace

import pytest

from tests.engines.harness.checks import compare, situations, waits
from tests.engines.harness.protocol import Request, Sampling
from tests.engines.harness.text import random_prompt
from tests.engines.sglang_tests.lora.spelling import with_adapters
from tests.engines.sglang_tests.speculation.spelling import METHODS, counted, speculating
from tests.engines.suite.features.lora import adapters
from tests.engines.suite.features.speculation import Drafting, started

pytestmark = [pytest.mark.needs("speculative_decoding"), pytest.mark.skipif(not METHODS, reason="too old")]

CHAIN, TREE = Drafting("eagle3", 3), Drafting("eagle3", 2, branches=2, is_misled=True)


def assert_accepts(engine):
    """Returns how often a request was verified."""
    prompts = [random_prompt(length, "steps") for length in (9, 140)]
    answers, (steps, accepted) = counted(
        engine, [Request(each, Sampling(30, logprobs=3)) for each in prompts]
    )
    pairs = [(prompt, answer) for prompt, (answer,) in zip(prompts, answers, strict=True)]
    compare.assert_all_greedy(engine.model, pairs, engine.dtype)
    assert accepted[1] > 0.25 * steps
    return steps


@pytest.mark.parametrize("drafting", [CHAIN, pytest.param(TREE, marks=pytest.mark.long)], ids=str)
def test_drafting_and_verifying_run_in_graphs(target, drafting):
    engine = started(target, drafting, max_batch=2)
    steps = assert_accepts(engine)
    if target.decodes_in_graphs and "paged_attention" not in engine.observed.fallbacks():
        assert "decode_graph" not in engine.observed.fallbacks()
        # A round verifies both requests, and runs the drafter once for each depth.
        assert len(engine.observed.read("graph_steps")) > (steps // 2 - 3) * (drafting.depth + 1)


@pytest.mark.long
@pytest.mark.simulator
@pytest.mark.parametrize("drafting", [CHAIN, TREE], ids=str)
def test_a_round_waits_only_before_it_starts(target, drafting):
    """SGLang uploads two lists of lengths from ordinary memory, and then reads the exact ones."""
    engine, counts = started(target, drafting, max_batch=2), []
    request = Request(random_prompt(9, "waits"), Sampling(100, temperature=0.3, top_p=0.9))
    places = waits.during(engine.observed, lambda: counts.append(counted(engine, [request])[1]))
    assert places.total() <= 3 * (counts[0].steps + 3), places


@pytest.mark.long
@pytest.mark.parametrize(
    "changes",
    [
        {"eager": True, "engine_arguments": {"disable_overlap_schedule": True}},
        {"ranks": 2},
        {"engine_arguments": {"enable_mixed_chunk": True}},
    ],
    ids=["eager without overlap", "two ranks", "mixed chunks"],
)
def test_a_tree_with(target, changes):
    engine = started(target, TREE, max_batch=2, **changes)
    assert_accepts(engine)
    situations.prefix_caching(engine)


@pytest.mark.long
def test_a_seed_gives_what_it_gives_without_drafts(target):
    sampling = Sampling(30, temperature=0.5, top_k=20, top_p=0.9, frequency_penalty=0.3)
    samplings = [replace(sampling, seed=1), Sampling(30, temperature=0.3, seed=2)]
    requests = [Request(random_prompt(12, "seeds"), each) for each in samplings]
    engine = started(target, TREE, max_batch=2)
    with_drafts, (steps, _) = counted(engine, requests)
    with target.offline(replace(engine.options, engine_arguments={})) as plain:
        assert plain.generate(requests) == with_drafts
    assert steps < 2 * 27


@pytest.mark.long
@pytest.mark.needs("lora")
def test_each_request_is_verified_with_its_own_adapter(target):
    each = adapters.adapter("llama", 8, adapters.ATTENTION)
    options = with_adapters(situations.small_options(target, "llama", target.dtypes[0], max_batch=2), [each])
    with target.offline(speculating(options, Drafting("ngram", 3, 2), None)) as engine:
        adapters.answer_with(target, engine, [each, None], tokens=24)
