"""Under LongRoPE and dynamic NTK scaling, no batch, chunk or cached prefix changes a request's angles.

lmdeploy has the same among the tests of its patches.
"""

import pytest

from tests.engines.guarantees import scaled_rotary
from tests.engines.harness.protocol import Options, Request, Sampling, is_before

pytestmark = [pytest.mark.long, pytest.mark.engine("vllm", "sglang"), pytest.mark.on_host]

#: By engine and patch: the kind of scaling that goes wrong without it.
NEEDED = {
    "vllm": {"separate_rope_scales": "dynamic", "recompute_at_rope_switch": "longrope"},
    "sglang": {
        "note_request_lengths": "dynamic",
        "share_keys_by_angles": "dynamic",
        "release_for_long_angles" if is_before("sglang", "1") else "recompute_with_long_angles": "longrope",
    },
}


def pytest_generate_tests(metafunc):
    if "patch" in metafunc.fixturenames:
        metafunc.parametrize("patch", NEEDED.get(metafunc.config.getoption("engine"), ["none"]))


def wrong_lengths(target, kind, **environment):
    sizes = {"cache_tokens": 1024, "chunk_tokens": 48, "max_length": 200, "max_batch": 8}
    model = scaled_rotary.scaled_checkpoint(kind)
    requests = [Request(prompt, Sampling(scaled_rotary.NEW_TOKENS)) for prompt in scaled_rotary.PROMPTS]
    options = Options(model, "float32", prefix_caching=True, environment=environment, **sizes)
    with target.offline(options) as engine:
        # The second time, the prefixes are cached.
        rounds = [[answer.tokens for (answer,) in engine.generate(requests)] for _ in range(2)]
        expected = engine.run(scaled_rotary.expected_answers, kind)
    return {length for answers in rounds for length in scaled_rotary.wrong_lengths(answers, expected)}


@pytest.mark.parametrize("kind", ["dynamic", "longrope"])
def test_each_request_gets_transformers_tokens(target, kind):
    assert wrong_lengths(target, kind) == set()


def test_some_do_not_without(target, patch):
    assert wrong_lengths(target, NEEDED[target.engine][patch], DLPATCH_DISABLE=f"{target.engine}.{patch}")
