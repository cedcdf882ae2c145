"""Each kind of drafter, in chains and in trees: its drafts are accepted, and no answer changes."""

import re

import numpy as np
import pytest

from tests.engines.harness.checks import compare, reference, situations
from tests.engines.harness.protocol import Request, Sampling
from tests.engines.harness.text import random_prompt
from tests.engines.suite.features.speculation import Drafting, spelling, started

STARTS = [
    Drafting("ngram", 3),
    Drafting("eagle", 1),
    Drafting("eagle3", 3),
    Drafting("draft_model", 3),
    Drafting("dflash", 2),
    Drafting("mtp", 2),
    Drafting("ngram", 3, branches=2),
    Drafting("eagle3", 2, branches=2, is_misled=True),
    Drafting("draft_model", 3, branches=2),
    Drafting("mtp", 2, branches=2),
]
pytestmark = [
    pytest.mark.long,
    pytest.mark.needs("speculative_decoding"),
    pytest.mark.parametrize("start", STARTS, ids=str),
]


@pytest.fixture
def engine(target, start):
    return started(target, start)


def test_drafts_are_accepted_at_each_depth_and_some_are_rejected(target, engine, start):
    """A misled drafter's first branch is always wrong, so all that is accepted lies on the others."""
    prompts = [random_prompt(length, "drafts") for length in (1, 20, 45, 200)]
    requests = [Request(prompt, Sampling(60, logprobs=3)) for prompt in prompts]
    answers, (steps, accepted) = spelling(target).counted(engine, requests)
    print(f"In {steps} steps, these drafts were accepted at each depth: {accepted}")
    pairs = [(prompt, answer) for prompt, (answer,) in zip(prompts, answers, strict=True)]
    compare.assert_all_greedy(engine.model, pairs, engine.dtype)
    assert len(accepted) == start.depth and sum(accepted) < start.depth * steps
    assert min(accepted) > (0.1 if start.method in ("ngram", "mtp") else 0.25) * steps
    # Each step gives one token and those accepted. A request's last step may give more than it needs.
    assert 0 <= len(prompts) + steps + sum(accepted) - 4 * 60 <= len(prompts) * start.depth


def test_prefix_hits_chunks_preemption_and_the_end_of_the_context(engine):
    situations.cached_prefills_in_a_crowd(engine)
    prompts = [random_prompt(16, index) for index in range(7)]
    steps = situations.generate(engine, prompts, [140] * 7)
    # A step that verifies drafts has few new tokens, and the first prefills have no more than the prompt.
    assert any(part.new > 16 for step in steps for part in step), "no sequence was resumed"
    situations.generate(engine, [random_prompt(490, "end")], [12])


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


def test_a_penalty_sees_the_drafts(engine):
    prompt = random_prompt(10, "options")
    (answer,) = engine.complete(prompt, Sampling(40, repetition_penalty=2.0))
    scores = np.array(reference.logits(engine.model, prompt, answer.tokens))
    for place, row in enumerate(scores):
        seen = list({*answer.tokens[:place], *prompt * engine.driver.repetition_counts_prompt})
        row[seen] = np.where(row[seen] > 0, row[seen] / 2, row[seen] * 2)
    compare.assert_best(engine.model, compare.shortfall(scores, answer.tokens), engine.dtype)


@pytest.mark.needs("regex")
def test_a_grammar_sees_the_drafts(engine):
    prompt = random_prompt(10, "options")
    samplings = [Sampling(30, regex="[a-m]{5} [n-z]{5}"), Sampling(30)]
    (constrained,), (plain,) = engine.generate([Request(prompt, each) for each in samplings])
    assert re.fullmatch("[a-m]{5} [n-z]{5}", constrained.text)
    compare.assert_greedy(engine.model, prompt, plain, engine.dtype)


def test_a_stop_token_ends_an_answer_among_the_drafts_unless_it_is_too_early(engine):
    prompt = random_prompt(10, "options")
    (plain,) = engine.complete(prompt, Sampling(30))
    stop = plain.tokens[3]
    samplings = [Sampling(30, stop_token_ids=[stop]), Sampling(30, min_tokens=20, stop_token_ids=[stop])]
    (stopped,), (held,) = engine.generate([Request(prompt, each) for each in samplings])
    place = plain.tokens.index(stop)
    assert stopped.tokens in (plain.tokens[:place], plain.tokens[: place + 1])
    assert stop not in held.tokens[:20] and len(held.tokens) >= 20
