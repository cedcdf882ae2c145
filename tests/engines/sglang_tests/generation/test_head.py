"""`--enable-fp32-lm-head` leaves the logits unrounded."""

import numpy as np
import pytest

from tests.engines.harness.checks import compare, situations
from tests.engines.harness.text import random_prompt
from tests.engines.sglang_tests.generation.calls import started

pytestmark = [pytest.mark.long, pytest.mark.needs("float32_head"), pytest.mark.dtype("bfloat16")]


def share_on_the_grid(target, **changes):
    """The best logits are above 2, where bfloat16 has only multiples of 1/64."""
    with started(target, {"enable_fp32_lm_head": True}, dtype="bfloat16", **changes) as engine:
        answers = situations.answer(engine, [random_prompt(n, "head") for n in (7, 40)], [16, 16], 2)
        compare.assert_all_greedy(engine.model, answers, "bfloat16")
        assert engine.observed.read("graph_steps") or not target.decodes_in_graphs
    gaps = 64 * np.array([np.ptp(list(row.values())) for _, answer in answers for row in answer.logprobs])
    return np.mean(abs(gaps - gaps.round()) < 0.01)


def test_the_logits_have_more_digits_than_the_model(target):
    assert share_on_the_grid(target) < 0.3


@pytest.mark.on_host
def test_without_the_patch_they_are_rounded(target):
    assert share_on_the_grid(target, unpatched=["float32_head"]) > 0.9
