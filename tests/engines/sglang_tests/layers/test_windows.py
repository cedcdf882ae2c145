"""Layers with a sliding window hold only that window."""

import pytest

from tests.engines.harness.checks import situations
from tests.engines.harness.text import random_prompt
from tests.engines.sglang_tests.rig.patch_list import without

pytestmark = [pytest.mark.long, pytest.mark.newest, pytest.mark.on_host]


def window_tokens(engine):
    return engine.get_server_info()["internal_states"][0]["memory_usage"]["token_capacity_swa"]


def started(target, family, **changes):
    sizes = {"max_batch": 1, "chunk_tokens": 64, "engine_arguments": {"swa_full_tokens_ratio": 0.1}}
    return target.offline(situations.small_options(target, family, "float32", **sizes | changes))


@pytest.mark.parametrize("family", ["gpt_oss", "gemma3n", "mistral"])
def test_a_sequence_is_longer_than_the_pool_of_its_windows(target, family):
    with started(target, family) as engine:
        assert engine.run(window_tokens) < 400
        prompt = random_prompt(440, "window")
        situations.generate(engine, [prompt], [40])
        steps = situations.generate(engine, [prompt + random_prompt(5, "more")], [8])
        assert situations.prefills(steps)[0].cached > 400


@pytest.mark.parametrize(
    ("family", "patch"), [("gemma3n", "keep_window_pool"), ("mistral", "windows_in_every_layer")]
)
def test_without_its_patch_a_model_has_no_such_pool(target, family, patch):
    with started(target, family, environment=without(patch)) as engine:
        assert engine.run(window_tokens) is None
