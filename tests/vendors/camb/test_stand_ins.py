"""Cambricon against the stand-ins for its libraries."""

import pytest

from tests.vendors.stand_ins import beyond_verify, running

FAULTS = {
    "a token-major cache": ("attention", '"head_major"', '"token_major"', "cache_write"),
    "cos before sin": ("dense", "x[None], sin, cos", "x[None], cos, sin", "rotary"),
    "unsigned 4-bit experts": (
        "moe",
        "signed_pairs(weight)",
        "signed_pairs(weight + 8)",
        "quantised_experts",
    ),
    "a length frozen in a graph": ("attention", "if batch.static", "if False", "decode_graph"),
}


@pytest.mark.slow
def test_each_documented_op_has_a_kernel_that_verifies_and_graphs_replay():
    running.assert_each_documented_op_has_a_kernel_and_graphs_replay("camb")


@pytest.mark.slow
def test_an_older_torch_mlu_ops_multiplies_int8_through_its_smooth_ops(tmp_path):
    stand_ins = running.as_release("camb", "torch_mlu_ops", "1.5.0", tmp_path)
    with open(stand_ins / "torch_mlu_ops" / "__init__.py", "a") as source:
        source.write("del scaled_matmul, scaled_quantize\n")
    cases = running.served(running.verify("camb", "--op", "w8a8_linear,w4a16_linear", stand_ins=stand_ins))
    assert cases["w8a8_linear"] and not cases["w4a16_linear"]


@pytest.mark.slow
def test_the_routings_and_activations_of_real_models():
    assert running.choices("camb") == set(beyond_verify.NAMES) - {"grouped_biased_softmax"}


@pytest.mark.long
def test_the_oldest_torch_mlu_ops_serves_all_but_gelu_and_a_biased_softmax(tmp_path):
    stand_ins = running.as_release("camb", "torch_mlu_ops", "1.5.0", tmp_path)
    running.assert_each_documented_op_has_a_kernel_and_graphs_replay("camb", stand_ins)
    assert running.choices("camb", stand_ins) == {"sigmoid", "grouped_sigmoid"}


def test_a_missing_or_old_library_is_named(tmp_path):
    running.assert_a_missing_or_old_library_is_named("camb", "torch_mlu_ops", tmp_path)


def test_detection_goes_by_the_drivers_node():
    assert running.detects("camb") and not running.detects("camb", MLU_VISIBLE_DEVICES="")


@pytest.mark.long
@pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)
def test_the_stand_ins_catch(fault):
    running.assert_caught("camb", *fault)
