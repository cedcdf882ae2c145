"""Models for which vLLM 0.35 needs something else than later releases."""

import pytest

from tests.engines.harness.protocol import is_before
from tests.engines.harness.running.processes import EngineError
from tests.engines.suite.test_vision import options_for
from tests.engines.vllm_tests.starts import since, small
from tests.engines.vllm_tests.towers.test_towers import assert_right_with

pytestmark = [
    pytest.mark.long,
    pytest.mark.on_host,
    since("0.35"),
    pytest.mark.skipif(not is_before("vllm", "0.36"), reason="is about vLLM 0.35"),
]


def test_kimi_linear_is_refused_with_the_release_that_has_it(target):
    options = small(target, "kimi_linear")
    with pytest.raises(EngineError, match=r"Kimi-Linear before vLLM 0\.36"), target.offline(options):
        pass


def test_gemma4_sizes_its_batches_of_images_without_an_accelerator(target):
    options = options_for(target, "gemma4_vision")
    assert_right_with(target, options, options.model)
    options = options_for(target, "gemma4_vision", environment={"DLPATCH_DISABLE": "vllm.gemma4_free_memory"})
    with pytest.raises(EngineError, match="Cannot access accelerator"):
        assert_right_with(target, options, options.model)
