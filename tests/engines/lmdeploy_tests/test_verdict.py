"""The run-time verdict, both ways, on a copy of the installed lmdeploy."""

import re
import shutil
from importlib.metadata import distribution

import pytest

from tests.engines.harness.checks import situations
from tests.engines.harness.running.processes import EngineError, python_path

pytestmark = [pytest.mark.long, pytest.mark.on_host]


def copy_of_lmdeploy(folder, version=None):
    installed = distribution("lmdeploy")
    binaries = shutil.ignore_patterns("*.so", "*.so.*", "__pycache__")
    shutil.copytree(installed.locate_file("lmdeploy"), folder / "lmdeploy", ignore=binaries)
    version = version or installed.version
    metadata = re.sub(r"(?m)^Version: .*", f"Version: {version}", installed.read_text("METADATA"), count=1)
    (folder / f"lmdeploy-{version}.dist-info").mkdir()
    (folder / f"lmdeploy-{version}.dist-info" / "METADATA").write_text(metadata)


def start(target, folder):
    environment = {"PYTHONPATH": python_path(folder)}
    return target.offline(situations.small_options(target, "qwen2", "float32", environment=environment))


def test_the_same_code_under_an_unlocked_version_runs(target, tmp_path):
    major, minor, *_ = distribution("lmdeploy").version.split(".")
    copy_of_lmdeploy(tmp_path, f"{major}.{minor}.99")
    with start(target, tmp_path) as engine:
        situations.alone(engine)
        assert engine.child.output().count(f"{major}.{minor}.99") >= 1


def test_a_changed_seam_under_a_locked_version_is_refused_before_a_model_loads(target, tmp_path):
    copy_of_lmdeploy(tmp_path)
    source = tmp_path / "lmdeploy" / "pytorch" / "backends" / "norm.py"
    code, changes = re.subn(
        r"def forward\(self,\s+x", "def forward(self, scale, x", source.read_text(), count=1
    )
    assert changes
    source.write_text(code)
    with (
        pytest.raises(EngineError, match=r"(?s)DriftError.*RMSNormImpl\.forward") as refusal,
        start(target, tmp_path),
    ):
        pass
    assert "Loading weights" not in str(refusal.value)
