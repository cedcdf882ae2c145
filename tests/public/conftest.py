"""Runs fresh interpreters, since importing dlpatch arms the process that does it."""

from functools import partial

import pytest

from tests.support import processes


@pytest.fixture
def python(tmp_path):
    return partial(processes.python, cwd=tmp_path, DLPATCH_VENDOR="cpu")


@pytest.fixture
def dlpatch(python):
    return partial(python, "-m", "dlpatch")
