import os
from pathlib import Path

import pytest
import torch

from dlpatch.kernels.conformance.call import difference
from dlpatch.kernels.limits import Limits
from dlpatch.vendors.cpu import launch, library
from tests.vendors.cpu.native import native

# test_build.py runs these tests again on libraries that it has built.
if "DLPATCH_TEST_CPU_LIBRARY" in os.environ:
    library.PATH = Path(os.environ["DLPATCH_TEST_CPU_LIBRARY"])


@pytest.fixture
def choose_isa(monkeypatch):
    def forget():
        library.load.cache_clear()
        launch._native.cache_clear()

    def choose(name):
        monkeypatch.setenv("DLPATCH_CPU_ISA", name)
        forget()

    yield choose
    forget()


@pytest.fixture
def isas(choose_isa):
    """Every instruction set of this machine."""
    choose_isa("portable")
    return library.runnable_isas(library.load().functions)


@pytest.fixture
def assert_match(isas, choose_isa):
    def check(calls):
        torch.set_num_threads(1)
        expected = [(call, call.to("cpu").run(call.contract(call.spec, Limits()))) for call in calls]
        assert expected
        for isa in isas:
            choose_isa(isa)
            for threads in (1, 3):
                for call, wanted in expected:
                    placed = call.to("cpu")
                    torch.set_num_threads(threads)
                    actual = placed.run(native(call.contract, call.spec))
                    torch.set_num_threads(1)
                    error, problem = difference(actual, wanted)
                    assert error <= call.tolerance, (isa, threads, call.label, call.spec, problem)

    return check


@pytest.fixture(autouse=True)
def restore_threads():
    before = torch.get_num_threads()
    yield
    torch.set_num_threads(before)
