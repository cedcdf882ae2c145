"""`dlpatch verify` as a user runs it, on a vendor with one wrong kernel."""

import json
import os
from functools import partial

import pytest

from dlpatch.kernels.contracts import CONTRACTS
from tests.support import processes
from tests.vendors.example import announce_vendor

ONE_LAYER = """
import torch, dlpatch
from dlpatch.engines.shared import active
from dlpatch.kernels.contracts import Linear, LinearSpec, NormSpec, RmsNorm

active.context().build(RmsNorm, NormSpec(dtype=torch.float32, size=4, eps=0))
linear = active.context().build(Linear, LinearSpec(dtype=torch.float32, in_features=4, out_features=2))
linear(torch.ones(3, 4), torch.ones(2, 4), torch.ones(2))
"""


@pytest.fixture
def python(tmp_path):
    announce_vendor(tmp_path, "faulty", "tests.kernels.faulty_vendor")
    path = os.pathsep.join([str(tmp_path), str(processes.ROOT)])
    return partial(processes.python, PYTHONPATH=path, DLPATCH_VENDOR="faulty", XDG_CACHE_HOME=tmp_path)


@pytest.mark.slow
def test_the_record_names_the_wrong_kernel_alone(python):
    record = json.loads(python("-m", "dlpatch", "verify", "--json", code=1).stdout)
    results = {result["op"]: result for result in record["results"]}
    assert (record["passed"], record["vendor"], list(results)) == (False, "faulty", list(CONTRACTS))
    assert [op for op, result in results.items() if result["failures"]] == ["linear"]
    assert [op for op, result in results.items() if result["kernel_cases"]] == ["linear"]
    assert results["linear"]["kernel_seconds"] is not None


@pytest.mark.slow
def test_a_fault_is_saved_replayed_and_sent_back_to_the_reference(python, tmp_path):
    logged = python("-c", ONE_LAYER, DLPATCH_COMPARE=tmp_path / "calls").stderr
    (path,) = (tmp_path / "calls").iterdir()
    assert f"dlpatch verify --replay {path}" in logged
    assert "vendor faulty has no kernel for it" in python("-m", "dlpatch", "status").stdout

    replay = "-m", "dlpatch", "verify", "--replay", path
    assert "linear in float32 failed 1 of 1 cases" in python(*replay, code=1).stdout
    python(*replay, DLPATCH_REFERENCE="linear")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--op", "liner"], "did you mean linear"),
        (["--vendor", "none"], "no kernels to verify"),
        (["--simulate"], "has no simulator"),
    ],
)
def test_bad_arguments_get_one_line(python, arguments, message):
    done = python("-m", "dlpatch", "verify", *arguments, code=2)
    assert message in done.stderr.splitlines()[-1]
    assert not done.stdout and "Traceback" not in done.stderr
