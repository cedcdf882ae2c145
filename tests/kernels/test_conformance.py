import pytest
import torch

from dlpatch.kernels import contracts as ops
from dlpatch.kernels.conformance.call import cases
from dlpatch.kernels.conformance.checker import Checker
from dlpatch.kernels.conformance.graphs import check_graphs
from dlpatch.kernels.dispatch import Dispatcher
from dlpatch.kernels.graph import capture_refusals
from dlpatch.kernels.limits import Limits
from tests.kernels import planted


def checker(*kernels, **limits):
    return Checker(Dispatcher("acme", kernels, Limits(**limits)), torch.device("cpu"), lambda: None)


def check(kernel, dtype=torch.bfloat16):
    return checker(kernel).check(cases(ops.CONTRACTS[kernel.name], dtype, Limits()))


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (planted.DropsBias, "error"),
        (planted.IgnoresStrides, "error"),
        (planted.OverwritesInput, "overwrote its argument x"),
        (planted.ReturnsFloat32, "returned torch.float32"),
        (planted.ScaleOffByTwoPercent, "error"),
        (planted.WritesOneSlotLate, "error"),
        (planted.ChoosesWithoutBias, "error"),
        (planted.ForgetsZeroPoints, "error"),
        (planted.Crashes, "RuntimeError: no such op"),
    ],
)
def test_a_planted_fault_fails_even_in_the_coarsest_dtype(kernel, message):
    result = check(kernel)
    assert message in result.failures[0]
    assert result.worst_error > result.tolerance


def test_a_kernel_cannot_loosen_its_own_test():
    class Lenient(planted.DropsBias):
        @classmethod
        def tolerance(cls, dtype):
            return 100.0

        @classmethod
        def cases(cls, make):
            return iter(())

    assert check(Lenient).failures


def test_cases_that_the_reference_served_are_not_credited_to_the_kernel():
    class Picky(ops.RmsNorm):
        @classmethod
        def unsupported(cls, spec):
            return "odd size" if spec.size % 2 else None

        def __call__(self, x, weight):
            if not x.numel():
                self.fall_back("no tokens")
            return super().__call__(x, weight)

    result = check(Picky)
    assert (result.cases, result.kernel_cases, result.failures) == (5, 3, [])
    assert result.fallbacks == ["odd size", "no tokens"]


def test_cases_obey_the_limits():
    limits = Limits(block_sizes=(128,), cached_prefill_runs_alone=True)
    calls = list(cases(ops.PagedAttention, torch.float16, limits))
    assert {call.arguments["key_cache"].shape[1] for call in calls} == {128}
    assert not any(call.arguments["batch"].mixes_cached_prefill for call in calls)


class Capturable(ops.PagedAttention):
    def __call__(self, *arguments):
        with capture_refusals():
            return super().__call__(*arguments)


def test_a_graph_that_freezes_lengths_is_caught():
    correct = check_graphs(checker(Capturable), planted.RerunGraph, torch.float32)
    frozen = check_graphs(checker(Capturable), planted.FrozenLengthsGraph, torch.float32)
    assert (correct.failures, len(frozen.failures)) == ([], 3)


def test_a_graph_that_repeats_a_step_is_caught():
    (failure,) = check_graphs(checker(Capturable), planted.RunsUndeclaredGraph, torch.float32).failures
    assert "the step took effect 2 times" in failure
