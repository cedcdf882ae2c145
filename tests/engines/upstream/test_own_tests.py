"""Every test passes, except those in failures.toml, and each of these fails for the reason given there."""

import json
import re
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from dlpatch.base.toml import read_toml
from tests.engines.harness.models import checkpoint
from tests.engines.harness.protocol import Options
from tests.engines.upstream.sources import vllm_tests

pytestmark = [pytest.mark.upstream, pytest.mark.timeout(3600)]

HERE = Path(__file__).parent
VLLM_FILES = [
    "tests/v1/sample/test_sampling_params_e2e.py",
    "tests/detokenizer/test_stop_reason.py",
    "tests/samplers/test_logprobs.py",
    "tests/entrypoints/unit_tests/llm/test_generate.py",
]


def assert_as_recorded(target, folder, files, least, report, **variables):
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "--rootdir",
        folder,
        "-c",
        "/dev/null",
        f"--junitxml={report}",
    ]
    # The engine's own package of tests has the same name as ours.
    environment = target.environment(**variables) | {"PYTHONPATH": ""}
    subprocess.run(target.command(*map(str, [*command, *files])), cwd=folder, env=environment, check=False)
    cases = list(ElementTree.parse(report).iter("testcase"))
    failed = {
        case.get("name"): problem.get("message", "")
        for case in cases
        for problem in case
        if problem.tag in ("failure", "error", "skipped")
    }
    print(f"{len(cases) - len(failed)} of {len(cases)} passed")
    recorded = read_toml(HERE / "failures.toml").get(target.engine, {})
    assert failed.keys() == recorded.keys(), failed
    assert [name for name, message in failed.items() if not re.search(recorded[name]["error"], message)] == []
    assert len(cases) >= least


@pytest.mark.engine("vllm")
def test_vllm(target, tmp_path):
    assert_as_recorded(target, vllm_tests(), VLLM_FILES, 19, tmp_path / "report.xml")


@pytest.mark.engine("sglang")
def test_sglang(target, tmp_path):
    (tmp_path / "test_kits.py").write_text((HERE / "sglang_kits.py").read_text())
    with target.serve(Options(checkpoint("smollm2"), "float32")) as server:
        address = json.dumps([server.url, server.name])
        assert_as_recorded(
            target, tmp_path, ["test_kits.py"], 32, tmp_path / "report.xml", SUITE_SERVER=address
        )
        assert server.is_alive()
