"""MetaX against the stand-ins for its libraries."""

import pytest

from tests.vendors.stand_ins import beyond_verify, running

FAULTS = {
    "slots that are int32": ("attention", "batch.slots.long()", "batch.slots", "cache_write"),
    "a row-major int8 weight": ("quantised", "weight.t(),", "weight.t().contiguous(),", "w8a8_linear"),
    "an ignored zero point": ("quantised", "[None] * zero", "[None] * 0", "static_w8a8_linear"),
    "unpaired zeros": ("quantised_experts", "_pairs(others[0].mT).mT", "others[0]", "quantised_experts"),
    "swapped strides": ("moe", "bk=matrices.stride(2)", "bk=matrices.stride(1)", "experts"),
}


@pytest.mark.slow
def test_each_documented_op_has_a_kernel_that_verifies_and_graphs_replay():
    running.assert_each_documented_op_has_a_kernel_and_graphs_replay("maca")


@pytest.mark.long
@pytest.mark.parametrize("release", ["0.4.3", "0.4.6+maca3.7.1.5.torch2.8"])
def test_so_it_is_with_an_older_mcoplib_and_no_mctlass(release, tmp_path):
    stand_ins = running.as_release("maca", "mcoplib", release, tmp_path)
    (stand_ins / "mctlassEx.py").unlink()
    running.assert_each_documented_op_has_a_kernel_and_graphs_replay("maca", stand_ins)


@pytest.mark.long
def test_the_newest_mcoplib_without_mctlass_runs_int8_on_the_reference(tmp_path):
    stand_ins = running.copy_of_stand_ins("maca", tmp_path)
    (stand_ins / "mctlassEx.py").unlink()
    done = running.verify("maca", "--op", "w8a8_linear", stand_ins=stand_ins)
    assert not running.served(done)["w8a8_linear"] and "mctlassEx" in done.stdout


@pytest.mark.slow
def test_the_routings_and_activations_of_real_models():
    assert running.choices("maca") == set(beyond_verify.NAMES) - {"grouped_sigmoid"}


def test_a_missing_or_old_library_is_named(tmp_path):
    running.assert_a_missing_or_old_library_is_named("maca", "mcoplib", tmp_path)


def test_detection_goes_by_the_drivers_node():
    assert running.detects("maca") and not running.detects("maca", CUDA_VISIBLE_DEVICES="")


@pytest.mark.long
@pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)
def test_the_stand_ins_catch(fault):
    running.assert_caught("maca", *fault)
