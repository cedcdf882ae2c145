"""Each kind of drafter: its drafts are accepted, and no answer changes."""

import re
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pytest

from tests.engines.harness.checks import compare, reference, situations, waits
from tests.engines.harness.protocol import Request, Sampling
from tests.engines.harness.text import random_prompt
from tests.engines.vllm_tests import in_engine
from tests.engines.vllm_tests.own_runner import models
from tests.engines.vllm_tests.starts import since, small


class Start(NamedTuple):
    method: str
    drafts: int
    draft_sampling: str = "greedy"
    is_async: bool = True


COUNTERS = ("drafts", "draft_tokens", "accepted_tokens", "accepted_tokens_per_pos")
STARTS = [
    Start("ngram", 3),
    Start("eagle", 1, is_async=False),
    Start("eagle3", 3, "probabilistic"),
    Start("draft_model", 3),
    Start("dflash", 2),
]
pytestmark = [
    pytest.mark.long,
    since("0.34"),
    pytest.mark.parametrize("start", STARTS, ids=lambda s: s.method),
]


@pytest.fixture
def engine(target, start):
    speculation = models.speculation(start.method, start.drafts, draft_sample_method=start.draft_sampling)
    arguments = {
        "speculative_config": speculation,
        "disable_log_stats": False,
        "async_scheduling": start.is_async,
    }
    options = replace(small(target, "qwen3", engine_arguments=arguments), model=models.predictable())
    return target.shared(target.offline, options)


def test_drafts_are_accepted_at_each_depth_and_some_are_rejected(engine, start):
    before = engine.run(in_engine.counters)
    prompts = [random_prompt(length, "drafts") for length in (1, 20, 45, 200)]
    compare.assert_all_greedy(engine.model, situations.answer(engine, prompts, [60] * 4, 3), engine.dtype)
    after = engine.run(in_engine.counters)
    steps, drafted, accepted, by_depth = (
        np.subtract(after[name], before[name])
        for name in (f"vllm:spec_decode_num_{kind}" for kind in COUNTERS)
    )
    print(f"{accepted} of {drafted} drafts were accepted in {steps} steps: {by_depth}")
    assert accepted == by_depth.sum() < drafted == start.drafts * steps
    assert min(by_depth) > (0.1 if start.method == "ngram" else 0.25) * steps
    # Each step gives one token and those accepted. A request's last step may give more than it needs.
    assert 0 <= len(prompts) + steps + accepted - 4 * 60 <= len(prompts) * start.drafts


def test_prefix_hits_preemption_and_the_end_of_the_context(engine):
    situations.cached_prefills_in_a_crowd(engine)
    situations.generate(engine, [random_prompt(16, index) for index in range(6)], [140] * 6)
    assert engine.run(in_engine.counters)["vllm:num_preemptions"]
    situations.generate(engine, [random_prompt(500, "end")], [12])


def test_sampled_tokens_keep_their_distribution(engine):
    """The second token is the first that is drafted. Its probability given the first is known."""
    prompt, temperature = random_prompt(6, "distribution") * 2, 0.7
    requests = [Request(prompt, Sampling(3, temperature, seed=seed, top_k=3)) for seed in range(160)]
    seen, expected = np.zeros(3), np.zeros(3)
    for (answer,) in engine.generate(requests):
        rows = reference.logits(engine.model, prompt, answer.tokens)
        for token, logits in zip(answer.tokens[1:], rows[1:], strict=True):
            best = np.argsort(-logits)[:3]
            seen += best == token
            expected += np.exp(reference.log_softmax(logits[best] / temperature))
    # In 16 bits, the third and the fourth token may change places.
    assert seen.sum() > 0.97 * expected.sum()
    assert ((seen - expected) ** 2 / expected).sum() < 16, (seen, expected)


def test_options_see_the_drafts(engine):
    prompt = random_prompt(10, "options")
    (plain,) = engine.complete(prompt, Sampling(30))
    samplings = [
        Sampling(40, presence_penalty=2.0, repetition_penalty=100.0),
        Sampling(30, regex="[a-m]{5} [n-z]{5}"),
    ]
    samplings.append(Sampling(30, min_tokens=20, stop_token_ids=[plain.tokens[3]]))
    (penalised,), (constrained,), (held,) = engine.generate([Request(prompt, each) for each in samplings])
    assert len(set(penalised.tokens)) == 40
    assert re.fullmatch("[a-m]{5} [n-z]{5}", constrained.text)
    assert plain.tokens[3] not in held.tokens[:20] and len(held.tokens) >= 20


@pytest.mark.simulator
def test_a_step_waits_once_more_for_exact_lengths(engine, start):
    def generate():
        engine.complete(random_prompt(9, "waits"), Sampling(100))

    # Every graph is captured by now, and capturing waits.
    generate()
    before = engine.run(in_engine.counters)["vllm:spec_decode_num_drafts"]
    places = waits.during(engine.observed, generate)
    steps = engine.run(in_engine.counters)["vllm:spec_decode_num_drafts"] - before
    assert steps < places.total() <= 2 * (steps + 3), places
