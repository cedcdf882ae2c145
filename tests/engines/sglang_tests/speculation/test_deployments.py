"""Speculation on ranks that share their tokens, and on prefill and decode nodes."""

from dataclasses import replace

import pytest

from tests.engines.harness.checks import compare, situations
from tests.engines.harness.protocol import Request, Sampling, is_before
from tests.engines.harness.text import random_prompt
from tests.engines.sglang_tests.disaggregation.nodes import Nodes
from tests.engines.sglang_tests.ranks.layouts import with_arguments
from tests.engines.sglang_tests.speculation.spelling import counted
from tests.engines.suite.features.speculation import Drafting, options_for

pytestmark = [pytest.mark.long, pytest.mark.needs("speculative_decoding")]

PROMPTS = [random_prompt(length, "deployed") for length in (9, 140, 30)]


@pytest.mark.needs("data_parallel")
@pytest.mark.parametrize(
    ("drafting", "layout"),
    [
        (Drafting("mtp", 2), {"attn_dp_size": 2}),
        (Drafting("mtp", 2, branches=2), {"attn_dp_size": 2, "moe_a2a_backend": "deepep"}),
        (Drafting("mtp", 2), {"moe_a2a_backend": "deepep"}),
    ],
    ids=["replicas", "replicas and experts", "experts"],
)
def test_ranks_draft_in_step(target, drafting, layout):
    """With one request, a replica is idle. With three, the replicas have different numbers of rows."""
    options, plain = options_for(target, drafting, ranks=2, max_batch=4)
    with target.offline(with_arguments(options, **layout)) as engine:
        pairs = situations.answer(engine, PROMPTS[:1], [12], 3)
        answers, (steps, accepted) = counted(
            engine, [Request(each, Sampling(30, logprobs=3)) for each in PROMPTS]
        )
        pairs += [(prompt, answer) for prompt, (answer,) in zip(PROMPTS, answers, strict=True)]
        compare.assert_all_greedy(plain, pairs, engine.dtype)
        assert accepted[1] > 0.1 * steps
        if not target.is_host:
            assert len(engine.observed.read("graph_steps")) > steps


@pytest.mark.skipif(is_before("sglang", "1"), reason="Disaggregation needs SGLang 1.0.")
def test_the_drafters_cache_moves_with_the_models(target):
    options, plain = options_for(target, Drafting("eagle3", 2, branches=2), max_batch=4)
    with Nodes(target, options, replace(options, environment={"SGLANG_TEST_RETRACT": "1"})) as nodes:
        with nodes.decode.observed.watch() as steps:
            answers = nodes.answers(PROMPTS, Sampling(30, logprobs=3))
        compare.assert_all_greedy(plain, answers, nodes.decode.dtype)
        # For each request, a round verifies 7 rows, and the drafter runs 7 and then 2.
        assert 0 < sum(map(len, steps)) < 0.6 * 3 * 30 * (7 + 7 + 2), "few drafts were accepted"
