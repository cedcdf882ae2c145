"""These tests need Triton, which the nox session `triton` has. They run its kernels under the interpreter."""

import os
from importlib.util import find_spec

import pytest
import wrapt

from tests.support.triton_interpreter import hasten

if find_spec("triton") is None:
    collect_ignore_glob = ["test_*.py"]
else:
    os.environ["TRITON_INTERPRET"] = "1"
    wrapt.register_post_import_hook(hasten, "triton.runtime.interpreter")


@pytest.fixture(autouse=True)
def quiet_lanes():
    """Masked lanes and saturated exponentials are no faults, but NumPy warns of them."""
    import numpy

    with numpy.errstate(all="ignore"):
        yield
