"""What a step with drafts costs in vLLM. The shared suite checks the answers."""

import pytest

from tests.engines.harness.checks import waits
from tests.engines.harness.protocol import Sampling
from tests.engines.harness.text import random_prompt
from tests.engines.suite.features.speculation import started
from tests.engines.suite.features.speculation.test_drafters import STARTS
from tests.engines.vllm_tests import in_engine


@pytest.mark.long
@pytest.mark.simulator
@pytest.mark.parametrize("start", STARTS[:5], ids=str)
def test_a_step_waits_once_more_for_exact_lengths(target, start):
    engine = started(target, start)

    def generate():
        engine.complete(random_prompt(9, "waits"), Sampling(100))

    # Every graph is captured by now, and capturing waits.
    generate()
    before = engine.run(in_engine.counters)["vllm:spec_decode_num_drafts"]
    places = waits.during(engine.observed, generate)
    steps = engine.run(in_engine.counters)["vllm:spec_decode_num_drafts"] - before
    assert steps < places.total() <= 2 * (steps + 3), places
