"""op-plugin's tests check the numbers of the simulator's models, which dlpatch's kernels are checked against.

The tests that are left out need a mode of the op that no kernel calls, such as int4 activations. The grouped
product's `antiquant_0` is left out because it rounds before the bias too, and allows no error for it.
"""

import pytest

from dlpatch.vendors.ascend import chips
from dlpatch.vendors.ascend.op_limits import op_limits
from dlpatch.vendors.ascend.simulator.counts import read_counts
from tests.vendors.ascend.outside import op_plugin


def named(prefix, *endings):
    return [prefix + ending for ending in endings]


#: For each op, a file and its tests.
TESTS = {
    "npu_rms_norm": ("test_npu_rms_norm.py", named("test_rms_norm", "", "_mix_dtype")),
    "npu_add_rms_norm": ("test_npu_add_rms_norm.py", named("test_add_rms_norm_", "fp16", "fp32")),
    "npu_swiglu": ("test_npu_swi_glu.py", ["test_swiglu"]),
    "npu_clipped_swiglu": ("test_npu_clipped_swiglu.py", ["test_swiglu"]),
    "npu_lightning_indexer": (
        "test_npu_lightning_indexer.py",
        [f"test_{layout}_lightning_indexer_eager" for layout in ("bsnd", "tnd")],
    ),
    "npu_sparse_flash_attention": ("test_npu_sparse_flash_attention.py", ["test_sfa_eager"]),
    "npu_quant_lightning_indexer": ("test_npu_quant_lightning_indexer.py", ["test_quant_lightning_indexer"]),
    "npu_kv_quant_sparse_flash_attention": (
        "test_npu_kv_quant_sparse_flash_attention.py",
        ["test_sfa_eager"],
    ),
    "npu_recurrent_gated_delta_rule": (
        "test_npu_recurrent_gated_delta_rule.py",
        ["test_recurrent_gated_delta_rule_1"],
    ),
    "npu_apply_rotary_pos_emb": (
        "test_npu_apply_rotary_pos_emb.py",
        named("test_npu_apply_rotary_pos_emb", "", "_TND"),
    ),
    "npu_rotary_mul": ("test_npu_rotary_mul.py", named("test_rotary_mul", "", "_mode")),
    "npu_moe_gating_top_k_softmax": ("test_npu_moe_gating_top_k_softmax.py", ["test_npu_noe_init_routing"]),
    "npu_moe_gating_top_k": ("test_npu_moe_gating_topk.py", named("test_npu_moe_gating_topk_", *"1234")),
    "npu_moe_init_routing_v2": (
        "test_npu_moe_init_routing_v2.py",
        named("test_npu_moe_init_routing_", "no_quant", "dynamic_quant"),
    ),
    "npu_grouped_matmul": (
        "test_npu_grouped_matmul.py",
        named("test_npu_grouped_matmul_", *"012345", "A16W4", "A8W4"),
    ),
    "npu_quantize": (
        "test_npu_quantize.py",
        named("test_npu_quantize_", "3_3_3_3_1_int8", "ascend_quant_v2_perchannel"),
    ),
    "npu_dequant_swiglu_quant": ("test_npu_dequant_swiglu_quant.py", ["test_npu_dequant_swiglu_quant_1"]),
    "npu_moe_token_unpermute": (
        "test_npu_moe_token_permute_and_unpermute.py",
        [
            f"test_unpermute_num_tokens_1024_hidden_size_6144_topk_{k}_num_experts_128_bfloat16"
            for k in (1, 4)
        ],
    ),
    "npu_dynamic_quant": (
        "test_npu_dynamic_quant.py",
        named("test_npu_dynamic_quant_", "fp16_input", "bf16_input", "fp16_input_smooth_group"),
    ),
    "npu_quant_matmul": (
        "test_npu_quant_matmul.py",
        named("test_npu_quant_matmul_", "bf16", "bf16_nz", "fp16_nz"),
    ),
    "npu_weight_quant_batchmatmul": (
        "test_npu_convert_weight_to_int4pack.py",
        ["test_npu_convert_weight_to_int4pack"],
    ),
    "npu_top_k_top_p": (
        "test_npu_top_k_top_p.py",
        [
            f"test_npu_apply_{by}_vocab_size_152064_batch_size_4_float32"
            for by in ("top_k_top_p", "top_k", "top_p")
        ],
    ),
}
#: The tests of the int8 product make their weights with it.
IN_PASSING = {"npu_format_cast_"}
#: This branch of op-plugin has no test of them.
UNTESTED = {"npu_chunk_gated_delta_rule", "npu_quant_grouped_matmul_dequant"}


def test_every_op_that_the_kernels_call_is_here():
    called = {op for chip in chips.CHIPS for cann in chips.RELEASES for op in op_limits(chip, cann).ops}
    assert called == TESTS.keys() | IN_PASSING | UNTESTED


@pytest.mark.parametrize("op", TESTS)
def test_op_plugins_tests_pass(op, tmp_path):
    file, tests = TESTS[op]
    assert op_plugin.outcomes(file, tests, tmp_path) == dict.fromkeys(tests)
    assert op in {name.lstrip("_") for name in read_counts(tmp_path / "counts")}
