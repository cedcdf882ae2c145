"""Files that users keep still open whole. dlpatch 0.1.0 wrote the fixtures: never write them again."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from dlpatch.drift.lockfile import read_lock

HERE = Path(__file__).parent
CALLS = HERE / "fixtures" / "calls"
LOCK = HERE / "fixtures" / "lock"
SEAM_KEYS = {
    "seam",
    "verdict",
    "patches",
    "pack",
    "engine",
    "version",
    "baseline",
    "roles",
    "drift",
    "refused",
    "detail",
    "old_signature",
    "new_signature",
    "moved_to",
    "diff",
}

# One process for all the files, because importing torch is most of the cost.
REPLAY = """
import runpy, sys
for path in sys.argv[1:]:
    sys.argv = ["dlpatch", "verify", "--vendor", "cpu", "--replay", path]
    try:
        runpy.run_module("dlpatch", run_name="__main__")
    except SystemExit as end:
        assert not end.code, path
"""


@pytest.fixture
def toy(dlpatch, tmp_path):
    """Runs a command on a copy of the toy pack, its lock and its engine."""
    shutil.copytree(LOCK, tmp_path, dirs_exist_ok=True)
    cache = str(tmp_path / "cache")
    return lambda *words, code=0: dlpatch(*words, "--pack", "frozen", code=code, XDG_CACHE_HOME=cache)


def verdicts(report):
    return {seam["seam"]: seam["verdict"] for seam in report["seams"] if seam["verdict"] != "ok"}


def test_the_locked_source_is_clean(toy):
    report = json.loads(toy("check", "./toy-2.0", "--json").stdout)
    assert {"seams", "releases", "errors", "exit_code"} <= set(report)
    assert (report["exit_code"], report["errors"], verdicts(report)) == (0, [], {})


def test_an_unresolved_seam_exits_with_2(toy):
    report = json.loads(toy("check", "./toy-1.0", "--json", code=2).stdout)
    assert verdicts(report) == {"toy.dynamic:made": "unresolved"}


def test_a_changed_source_drifts(toy, tmp_path):
    ops = tmp_path / "toy-2.0" / "toy" / "ops.py"
    text = ops.read_text().replace("x + 2", "x + 3").replace("timeout: float = 1.5", "timeout=2")
    ops.write_text(text.replace("def scale", "def gone").replace("def helper", "def left"))
    ops.with_name("new.py").write_text("def helper(x):\n    return x\n")
    report = json.loads(toy("check", "./toy-2.0", "--json", code=1).stdout)
    assert report["exit_code"] == 1
    assert all(set(seam) >= SEAM_KEYS for seam in report["seams"])
    assert verdicts(report) == {
        "toy.ops:Layer.forward": "body",
        "toy.ops:fetch": "signature",
        "toy.ops:helper": "moved",
        "toy.ops:scale": "missing",  # Not moved: `also_in` lists the other module.
    }
    roles = {role for seam in report["seams"] for role in seam["roles"]}
    assert roles >= {"wrapped", "replaced", "watched", "imported"}


@pytest.mark.parametrize("sources", [["./toy-1.0"], ["./toy-2.0"], ["./toy-1.0", "./toy-2.0"]], ids=" ".join)
def test_locking_again_loses_no_record(toy, tmp_path, sources):
    """With one source, the other release is carried over from the file. With both, there is no file."""
    if len(sources) == 2:
        (tmp_path / "frozen.lock").unlink()
    toy("lock", *sources)
    old, new = (
        read_lock(
            SimpleNamespace(name="frozen", engine="toy", module="frozen", file=str(folder / "frozen.py"))
        )
        for folder in (LOCK, tmp_path)
    )
    assert old.releases.keys() == new.releases.keys()
    for version, records in old.releases.items():
        assert records.items() <= new.releases[version].items()


@pytest.mark.torch
@pytest.mark.slow
def test_saved_calls_replay(python):
    lines = python("-c", REPLAY, *sorted(CALLS.glob("*.safetensors"))).stdout.splitlines()
    assert lines.count("passed") == 15


@pytest.mark.torch
@pytest.mark.slow
def test_saved_calls_hold_their_values(python):
    python(HERE / "stored_calls.py", CALLS)
