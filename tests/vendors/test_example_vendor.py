"""The vendor under examples/. The engine suite runs each engine on it."""

import json
import os
import subprocess
import sys

from tests.vendors.example import SOURCE, install_example


def test_it_is_small():
    files = [SOURCE / "pyproject.toml", *SOURCE.glob("acme_vendor/*.py")]
    assert sum(len(file.read_text().splitlines()) for file in files) < 150


def test_once_installed_it_verifies_with_two_kernels_and_the_reference_for_the_rest(tmp_path):
    command = ["verify", "--vendor", "acme", "--op", "rms_norm,gated_activation,cache_write", "--json"]
    environment = os.environ | {"PYTHONPATH": str(install_example(tmp_path))}
    output = subprocess.check_output([sys.executable, "-m", "dlpatch", *command], env=environment)
    record = json.loads(output)
    assert record["passed"] and record["device"] == "Acme 1"
    served = {result["op"] for result in record["results"] if result["kernel_cases"]}
    assert served == {"rms_norm", "gated_activation"}
