"""Finding a planted fault inside a real engine: by the trial, DLPATCH_COMPARE and DLPATCH_REFERENCE."""

import re
import subprocess
import sys

import pytest

from tests.engines.harness.checks import situations
from tests.engines.harness.running.processes import python_path
from tests.engines.harness.target import Target
from tests.vendors.example import announce_vendor

pytestmark = [pytest.mark.long, pytest.mark.on_host]


def test_the_fault_is_named_saved_replayed_and_avoided(target, tmp_path, monkeypatch):
    """The vendor's linear kernel drops the bias, which in Qwen2 only the attention's projection has."""
    announce_vendor(tmp_path, "faulty", "tests.kernels.faulty_vendor")
    monkeypatch.setenv("PYTHONPATH", python_path(tmp_path))
    faulty = Target(target.engine, "faulty")

    def started(**switch):
        return faulty.offline(situations.small_options(faulty, "qwen2", "float32", environment=switch))

    with (
        pytest.raises(
            Exception, match=r"The linear kernel gives wrong results on this device for LinearSpec"
        ),
        started(),
    ):
        pass

    with started(DLPATCH_COMPARE=str(tmp_path / "calls")) as engine:
        with pytest.raises(AssertionError):
            situations.alone(engine)
        (report,) = re.findall(
            r"\w+ kernel's output differs from the reference in \S+", engine.child.output()
        )
    assert re.fullmatch(r"linear .* in \S*layers\.0\.self_attn\.qkv_proj", report)

    (saved,) = (tmp_path / "calls").iterdir()
    command = [sys.executable, "-m", "dlpatch", "verify", "--replay", saved]
    assert subprocess.run(command, env=faulty.environment()).returncode == 1

    with started(DLPATCH_REFERENCE="linear") as engine:
        situations.alone(engine)
