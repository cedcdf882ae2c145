"""Speculation through the OpenAI server."""

import pytest

from tests.engines.harness.checks import compare
from tests.engines.harness.protocol import Sampling
from tests.engines.harness.text import random_prompt
from tests.engines.suite.features.speculation import Drafting, spelling, started

pytestmark = [pytest.mark.long, pytest.mark.needs("speculative_decoding")]


def test_whole_and_streamed_answers_are_the_models_own(target):
    server = started(target, Drafting("eagle3", 3, branches=1 + spelling(target).HAS_TREES), target.serve)
    api, words = server.endpoint("chat"), random_prompt(20, "served drafts")
    with server.observed.watch() as steps:
        (whole,) = api.complete(words, Sampling(40))
    compare.assert_greedy(server.model, api.prompt(words), whole, server.dtype)
    assert any(len(step) > 1 or 1 < step[0].new < len(words) for step in steps), "no step verified drafts"
    assert api.stream(words, Sampling(40)).tokens == whole.tokens
