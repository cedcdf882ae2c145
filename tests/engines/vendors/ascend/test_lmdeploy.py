"""lmdeploy's sampler reaches the vendor's op only through its patch, and draws the same tokens either way."""

import pytest

from tests.engines.harness import text
from tests.engines.harness.checks import situations
from tests.engines.harness.protocol import Request, Sampling
from tests.engines.lmdeploy_tests.switching import each_without, switched_off
from tests.engines.vendors.ascend import fused_ops

pytestmark = [pytest.mark.long, pytest.mark.simulator, pytest.mark.engine("lmdeploy")]


@each_without("sample_by_the_ops")
def test_without_the_patch_the_op_does_not_run(target, without):
    if fused_ops.is_310p(target):
        pytest.skip("310P lacks the op")
    request = Request(text.random_prompt(9, "needed"), Sampling(12, 2.0, top_k=20, top_p=0.9, seed=7))
    tokens, ran = [], []
    for patch in (None, without):
        options = situations.small_options(target, "llama", "float16", environment=switched_off(patch))
        with target.offline(options) as engine:
            before = engine.observed.device_counts()["npu_top_k_top_p"]
            tokens.append(engine.generate([request])[0][0].tokens)
            ran.append(engine.observed.device_counts()["npu_top_k_top_p"] > before)
    assert ran == [True, False] and tokens[0] == tokens[1]
