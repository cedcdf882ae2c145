import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from dlpatch.kernels.contracts import CONTRACTS
from tests.vendors.example import announce_vendor

ONE_LAYER = """
import torch, dlpatch
from dlpatch.kernels.contracts import Linear, LinearSpec, NormSpec, RmsNorm
from dlpatch.vendors import active

active.context().build(RmsNorm, NormSpec(dtype=torch.float32, size=4, eps=0))
linear = active.context().build(Linear, LinearSpec(dtype=torch.float32, in_features=4, out_features=2))
linear(torch.ones(3, 4), torch.ones(2, 4), torch.ones(2))
"""


@pytest.fixture
def python(tmp_path):
    announce_vendor(tmp_path, "faulty", "tests.kernels.faulty_vendor")

    def run(*arguments, **variables):
        environment = {key: value for key, value in os.environ.items() if "DLPATCH" not in key}
        environment["PYTHONPATH"] = os.pathsep.join([str(tmp_path), str(Path(__file__).parents[2])])
        environment |= {"DLPATCH_VENDOR": "faulty", "XDG_CACHE_HOME": str(tmp_path), **variables}
        return subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)

    return run


def test_the_record_names_the_wrong_kernel_alone(python):
    done = python("-m", "dlpatch", "verify", "--json")
    record = json.loads(done.stdout)
    assert (done.returncode, record["passed"], record["vendor"]) == (1, False, "faulty")
    assert [result["op"] for result in record["results"]] == list(CONTRACTS)
    assert [result["op"] for result in record["results"] if result["failures"]] == ["linear"]
    assert [result["op"] for result in record["results"] if result["kernel_cases"]] == ["linear"]
    assert record["results"][0]["kernel_seconds"] is not None


def test_a_fault_is_saved_replayed_and_sent_back_to_the_reference(python, tmp_path):
    logged = python("-c", ONE_LAYER, DLPATCH_COMPARE=str(tmp_path / "calls")).stderr
    (path,) = (tmp_path / "calls").iterdir()
    assert f"dlpatch verify --replay {path}" in logged
    assert "vendor faulty has no kernel for it" in python("-m", "dlpatch", "status").stdout

    replay = "-m", "dlpatch", "verify", "--replay", path
    wrong, mended = python(*replay), python(*replay, DLPATCH_REFERENCE="linear")
    assert (wrong.returncode, mended.returncode) == (1, 0)
    assert "linear in float32 failed 1 of 1 cases" in wrong.stdout


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        (["--op", "liner"], "did you mean linear"),
        (["--vendor", "none"], "no kernels to verify"),
        (["--simulate"], "has no simulator"),
    ],
)
def test_bad_arguments_get_one_line(python, arguments, says):
    done = python("-m", "dlpatch", "verify", *arguments)
    assert (done.returncode, done.stdout) == (2, "")
    assert says in done.stderr.splitlines()[-1]
    assert "Traceback" not in done.stderr
