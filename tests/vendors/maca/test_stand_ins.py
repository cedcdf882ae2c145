"""MetaX against the stand-ins for its libraries."""

import pytest

from tests.vendors.stand_ins import running

FAULTS = {
    "slots that are int32": ("attention", "batch.slots.long()", "batch.slots", "cache_write"),
    "a row-major int8 weight": ("quantised", "weight.t(),", "weight.t().contiguous(),", "w8a8_linear"),
    "swapped strides": ("moe", "bk=matrices.stride(2)", "bk=matrices.stride(1)", "experts"),
}


@pytest.mark.slow
def test_every_op_but_mla_and_lora_has_a_kernel_that_verifies_and_graphs_replay():
    running.assert_every_op_but_mla_and_lora_has_a_kernel_and_graphs_replay("maca")


def test_a_missing_or_old_library_is_named(tmp_path):
    running.assert_a_missing_or_old_library_is_named("maca", "mcoplib", tmp_path)


def test_detection_goes_by_the_drivers_node():
    assert running.detects("maca") and not running.detects("maca", CUDA_VISIBLE_DEVICES="")


@pytest.mark.long
@pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)
def test_the_stand_ins_catch(fault):
    running.assert_caught("maca", *fault)
