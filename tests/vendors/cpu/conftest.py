import os
from pathlib import Path

import pytest
import torch

from dlpatch.vendors.cpu import launch, library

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


@pytest.fixture(autouse=True)
def restore_threads():
    before = torch.get_num_threads()
    yield
    torch.set_num_threads(before)
