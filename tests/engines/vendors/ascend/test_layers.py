"""Models with recurrent state, sparse attention or sinks decode on the fused ops, in graphs."""

import pytest

from tests.engines.harness import text
from tests.engines.harness.checks import situations
from tests.engines.harness.starts import Start, on
from tests.engines.vendors.ascend import fused_ops

pytestmark = [pytest.mark.simulator, pytest.mark.newest]

SPARSE = Start("deepseek_v32")
#: CANN's ops for the delta rule and for sinks take only bfloat16.
DECODES_WITH = {
    Start("qwen3_next", "bfloat16"): {"npu_recurrent_gated_delta_rule", "npu_fused_infer_attention_score"},
    SPARSE: {"npu_lightning_indexer", "npu_sparse_flash_attention"},
    Start("gpt_oss", "bfloat16"): {"npu_fused_infer_attention_score_v2", "npu_clipped_swiglu"},
}


@on(DECODES_WITH, short=[SPARSE])
def test_the_fused_ops_of_each_family_do_the_work(target, engine, start):
    if fused_ops.is_310p(target):
        pytest.skip("310P has none of these ops")
    before = engine.observed.device_counts()
    situations.generate(engine, [text.random_prompt(n, "fused layers") for n in (5, 40, 9)], [12] * 3)
    counts, expected = engine.observed.device_counts() - before, DECODES_WITH[start]
    if "not in float32" in str(engine.observed.read("fallbacks")):
        # Some engines keep this state in float32.
        expected = expected - {"npu_recurrent_gated_delta_rule"}
    assert counts["graph replays"] >= 10 and all(counts[op] >= 10 for op in expected), dict(counts)
    assert not [name for name in counts if "on the AI CPU at" in name and "kernels/" in name]
    fused_ops.assert_fused(target, engine, engine.observed.ops())
