"""One check for each sampling option, for the offline API and for a server's endpoints alike.

Each gets an `api` (`Offline` or `Endpoint`) on a tiny model, and fails if the option is ignored.
"""

import json
import re

import numpy as np
import pytest

from dlpatch.engines.shared.features import SAMPLING
from dlpatch.engines.shared.support import Refused
from tests.engines.harness import text
from tests.engines.harness.checks import compare, reference
from tests.engines.harness.protocol import Sampling
from tests.engines.harness.running.processes import EngineError

WORDS = text.random_prompt(12, "sampling")


def check(api, option):
    gap = api.driver.gap(option, api.interface)
    if isinstance(gap, Refused):
        with pytest.raises(EngineError, match=re.escape(gap.why)):
            CHECKS[option](api)
        compare.assert_greedy(api.model, api.prompt(WORDS), one(api, Sampling()), api.dtype)
    else:
        CHECKS[option](api)


def one(api, sampling):
    (completion,) = api.complete(WORDS, sampling)
    return completion


def sample(api, **options):
    """Returns sampled tokens, and transformers' logprobs at each. A seed makes every run the same."""
    seed = None if api.driver.gap("seed", api.interface) else 11
    tokens = one(api, Sampling(**{"max_tokens": 48, "temperature": 1.0, "seed": seed, **options})).tokens
    assert len(tokens) == options.get("max_tokens", 48)
    return tokens, reference.logprobs(api.model, api.prompt(WORDS), tokens)


def better_than_chosen(api, tokens, rows):
    return rows > rows[np.arange(len(tokens)), tokens][:, None] + compare.margin(api.dtype)


def plain_answer(api):
    """Returns greedy tokens, and the index (2 or more) of one that does not occur earlier."""
    tokens = one(api, Sampling(12)).tokens
    return tokens, next(place for place in range(2, 12) if tokens[place] not in tokens[:place])


def assert_greedy_after(api, sampling, adjust):
    """Checks that each token is the best after `adjust(logits, earlier tokens)` has changed the logits."""
    tokens = one(api, sampling).tokens
    assert len(tokens) >= (sampling.min_tokens or sampling.max_tokens)
    tokens = tokens[: sampling.min_tokens]
    logits = reference.logits(api.model, api.prompt(WORDS), tokens)
    assert compare.shortfall(logits, tokens).max() > compare.margin(api.dtype), "the option changed nothing"
    for place, row in enumerate(logits):
        adjust(row, tokens[:place])
    compare.assert_best(api.model, compare.shortfall(logits, tokens), api.dtype)


def temperature(api):
    tokens, rows = sample(api, temperature=0.6, max_tokens=160)

    def likelihood(candidate):
        return reference.log_softmax(rows / candidate)[np.arange(len(tokens)), tokens].sum()

    assert max([0.2, 0.6, 1.0], key=likelihood) == 0.6


def top_k(api):
    ranks = better_than_chosen(api, *sample(api, top_k=3, temperature=2.0)).sum(axis=1)
    assert ranks.max() == 2


def top_p(api):
    tokens, rows = sample(api, top_p=0.6)
    mass_before = (np.exp(rows) * better_than_chosen(api, tokens, rows)).sum(axis=1)
    assert 0.3 < mass_before.max() < 0.6 + compare.margin(api.dtype)


def min_p(api):
    tokens, rows = sample(api, min_p=0.2)
    assert np.log(2) < compare.shortfall(rows, tokens).max() < np.log(5) + compare.margin(api.dtype)


def seed(api):
    first, again, other = (one(api, Sampling(12, temperature=1.0, seed=value)) for value in (1, 1, 2))
    assert first.tokens == again.tokens != other.tokens


def n(api):
    completions = api.complete(WORDS, Sampling(16, temperature=1.0, n=3))
    assert len({tuple(completion.tokens) for completion in completions}) == 3
    for completion in completions:
        rows = reference.logprobs(api.model, api.prompt(WORDS), completion.tokens)
        # Words drawn for another context lie about 6 below the best.
        assert len(completion.tokens) == 16 and compare.shortfall(rows, completion.tokens).mean() < 3.5


def presence_penalty(api):
    def adjust(row, earlier):
        row[list(set(earlier))] -= 1.5

    assert_greedy_after(api, Sampling(48, presence_penalty=1.5), adjust)


def frequency_penalty(api):
    def adjust(row, earlier):
        row -= 0.7 * np.bincount(earlier, minlength=len(row))

    assert_greedy_after(api, Sampling(64, frequency_penalty=0.7), adjust)


def repetition_penalty(api):
    def adjust(row, earlier):
        repeated = list({*earlier, *(api.prompt(WORDS) if api.driver.repetition_counts_prompt else [])})
        row[repeated] = np.where(row[repeated] > 0, row[repeated] / 1.4, row[repeated] * 1.4)

    assert_greedy_after(api, Sampling(48, repetition_penalty=1.4), adjust)


def logit_bias(api):
    tokens, place = plain_answer(api)
    bias = {tokens[0]: -100.0, tokens[place]: 4.0}

    def adjust(row, earlier):
        row[list(bias)] += list(bias.values())

    assert_greedy_after(api, Sampling(16, logit_bias=bias), adjust)


def banning(token):
    def adjust(row, earlier):
        row[token] = -np.inf

    return adjust


def clearly_chosen(api):
    """Returns the one of the first greedy tokens whose logit leads the second best by most."""
    tokens = one(api, Sampling(6)).tokens
    best_two = np.sort(reference.logits(api.model, api.prompt(WORDS), tokens))[:, -2:]
    return tokens[np.diff(best_two).argmax()]


def bad_words(api):
    token = clearly_chosen(api)
    assert_greedy_after(api, Sampling(12, bad_words=[text.decode(api.model, [token])]), banning(token))


def stop(api):
    tokens, place = plain_answer(api)
    stopped = one(api, Sampling(12, stop=[text.decode(api.model, [tokens[place]])]))
    assert stopped.text.strip() == text.decode(api.model, tokens[:place]).strip()
    assert stopped.finish_reason == "stop"


def stop_token_ids(api):
    tokens, place = plain_answer(api)
    stopped = one(api, Sampling(12, stop_token_ids=[tokens[place]]))
    assert stopped.tokens in (tokens[:place], tokens[: place + 1])
    assert stopped.finish_reason == "stop"


def min_tokens(api):
    token = clearly_chosen(api)
    if api.driver.gap("stop_token_ids", api.interface):
        ending = {"stop": [text.decode(api.model, [token])]}
    else:
        ending = {"stop_token_ids": [token]}
    assert_greedy_after(api, Sampling(16, min_tokens=8, **ending), banning(token))


def logprobs(api):
    completion = one(api, Sampling(12, logprobs=3))
    assert [len(row) for row in completion.logprobs] == [3] * 12
    compare.assert_greedy(api.model, api.prompt(WORDS), completion, api.dtype)
    rows = reference.logprobs(api.model, api.prompt(WORDS), completion.tokens)
    for given, row in zip(completion.logprobs, rows, strict=True):
        assert row[list(given)].min() >= np.sort(row)[-3] - compare.margin(api.dtype)


def prompt_logprobs(api):
    """The prompt is longer than a chunk, and is sent twice, because a prefix hit must not drop logprobs."""
    words = text.random_prompt(150, "scored")
    expected = reference.logprobs(api.model, words[:1], words[1:])[np.arange(149), words[1:]]
    for _ in range(2):
        given = api.prompt_logprobs(words)
        assert len(given) == 149
        compare.assert_close(api.model, given - expected, api.dtype)


def json_schema(api):
    properties = {"colour": {"enum": ["red", "green"]}, "ripe": {"type": "boolean"}}
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    completion = one(api, Sampling(96, json_schema=schema | {"additionalProperties": False}))
    document = json.loads(completion.text)
    assert document.keys() == properties.keys() and completion.finish_reason == "stop"
    assert document["colour"] in ("red", "green") and isinstance(document["ripe"], bool)


def regex(api):
    pattern = "[0-9]{3}-(yes|no)"
    assert re.fullmatch(pattern, one(api, Sampling(24, regex=pattern)).text)


CHECKS = {option: globals()[option] for option in SAMPLING}
