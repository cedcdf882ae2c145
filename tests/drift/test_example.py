"""The example pack works when it is installed from its folder, beside the real sglang."""

import json
import os
import shutil
import sys

import pytest

from dlpatch.base.toml import read_toml
from dlpatch.index.settings import read_settings
from tests.support.processes import ROOT, dlpatch, python, run

pytestmark = pytest.mark.network

EXAMPLE = ROOT / "examples/sglang-backports"
PACK = ("--pack", "sglang_backports.pack")


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """Returns a folder with the example and what its tests need."""
    root = tmp_path_factory.mktemp("example")
    shutil.copytree(EXAMPLE, root / "source")
    install(root / "site", "--no-deps", root / "source")
    install(root / "site", *read_toml(EXAMPLE / "pyproject.toml")["project"]["optional-dependencies"]["test"])
    return root / "site"


def install(folder, *arguments):
    command = ("uv", "pip", "install", "--python", sys.executable, "--target", folder, *arguments)
    run(*command, **read_settings().uv_environment())


@pytest.mark.build
@pytest.mark.parametrize(
    ("version", "state"),
    [
        ("0.4.4", "pending"),
        pytest.param("0.4.4.post1", "pending", marks=pytest.mark.long),
        ("0.4.4.post2", "skipped"),
    ],
)
def test_its_tests_pass_and_its_entry_point_is_found(site, tmp_path, version, state):
    install(tmp_path, "--no-deps", f"sglang=={version}")
    variables = {"PYTHONPATH": f"{tmp_path}{os.pathsep}{site}", "DLPATCH_VENDOR": "none"}
    python("-m", "pytest", "--dlpatch-require-calls", cwd=site.parent / "source", **variables)
    script = (
        "import dlpatch; print(*{p.state for p in dlpatch.apply('sglang').patches if 'backports' in p.id})"
    )
    done = python("-c", script, cwd=tmp_path, **variables)
    assert (done.stdout.split(), "warning" in done.stderr) == ([state], False), done.stderr
    assert (site / "sglang_backports/backports.lock").is_file()


def test_its_lock_is_current():
    done = dlpatch(
        "check", "sglang==0.4.4", "sglang==0.4.4.post1", "sglang==0.4.4.post2", "--json", *PACK, cwd=EXAMPLE
    )
    seams = json.loads(done.stdout)["seams"]
    assert {(seam["version"], seam["verdict"]) for seam in seams} == {("0.4.4", "ok"), ("0.4.4.post1", "ok")}
