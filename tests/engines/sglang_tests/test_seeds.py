"""A seed with several samples, through the offline API."""

import pytest

from tests.engines.harness.checks import situations
from tests.engines.harness.protocol import Sampling
from tests.engines.harness.text import random_prompt
from tests.engines.sglang_tests.rig.patch_list import selected_patches

pytestmark = [pytest.mark.long, pytest.mark.on_host]


def draw_twice(target, **environment):
    options = situations.small_options(target, "llama", "float32", environment=environment)
    prompt, sampling = random_prompt(9, "seeds"), Sampling(12, temperature=1.0, min_p=0.01, seed=3, n=3)
    with target.offline(options) as engine:
        return [[tuple(sample.tokens) for sample in engine.complete(prompt, sampling)] for _ in range(2)]


def test_seeded_samples_differ_from_each_other_and_repeat(target):
    first, again = draw_twice(target)
    assert first == again and len(set(first)) == 3
    if "seed_each_sample" in selected_patches():
        first, _ = draw_twice(target, DLPATCH_DISABLE="sglang.seed_each_sample")
        assert len(set(first)) == 1
