"""op-plugin's tests check the numbers of the models of attention and of the cache's scatter.

Its other tests of the fused op assert nothing, have constant inputs, or quantise. It has none of the second
version with an int8 query, and its test of sinks has constant inputs.
"""

import pytest

from dlpatch.vendors.ascend import chips
from dlpatch.vendors.ascend.attention_limits import attention_limits
from dlpatch.vendors.ascend.simulator.counts import read_counts
from tests.vendors.ascend.outside import op_plugin

FUSED = "npu_fused_infer_attention_score"
#: For each op, a file and its test. The scatter on a copy has the model and the kernel of the one in place.
TESTS = {
    FUSED: (f"test_{FUSED}.py", "test_npu_infer_attention_score_PA"),
    "npu_incre_flash_attention": ("test_incre_flash_attention.py", "test_npu_incre_flash_attention"),
    "npu_prompt_flash_attention": ("test_prompt_flash_attention.py", "test_npu_prompt_flash_attention"),
    "npu_scatter_nd_update": ("test_npu_scatter_nd_update.py", "test_npu_scatter_nd_update"),
}


def test_every_op_that_the_kernels_call_is_here():
    called = {
        op for chip in chips.CHIPS for cann in chips.RELEASES for op in attention_limits(chip, cann).ops
    }
    assert {op.rstrip("_") for op in called} == {*TESTS, f"{FUSED}_v2"}


@pytest.mark.parametrize("op", TESTS)
def test_op_plugins_test_passes(op, tmp_path, monkeypatch):
    if op == FUSED:
        monkeypatch.setenv("PYTEST_PLUGINS", f"{__package__}.first_block")
    file, test = TESTS[op]
    assert op_plugin.outcomes(file, [test], tmp_path) == {test: None}
    assert op in read_counts(tmp_path / "counts")
