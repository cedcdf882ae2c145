"""The vendor under examples/. The engine suite runs each engine on it."""

import json

import pytest

from tests.support.processes import dlpatch
from tests.vendors.example import install_example

pytestmark = pytest.mark.build


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    return install_example(tmp_path_factory.mktemp("acme"))


def test_status_knows_it_without_loading_torch(site, tmp_path):
    (tmp_path / "torch.py").write_text("raise SystemExit('torch was imported')")
    report = json.loads(dlpatch("status", "--vendor", "acme", "--json", cwd=tmp_path, PYTHONPATH=site).stdout)
    assert (report["vendor"], report["errors"]) == ("acme", [])


def test_two_kernels_are_enough_because_the_reference_serves_the_rest(site):
    command = "verify", "--vendor", "acme", "--op", "rms_norm,gated_activation,cache_write", "--json"
    record = json.loads(dlpatch(*command, PYTHONPATH=site).stdout)
    assert record["passed"] and record["device"] == "Acme 1"
    served = {result["op"] for result in record["results"] if result["kernel_cases"]}
    assert served == {"rms_norm", "gated_activation"}
    assert "Acme has only SiLU" in {reason for result in record["results"] for reason in result["fallbacks"]}
