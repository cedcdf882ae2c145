"""`make add-release` lists a release in order, and leaves nothing behind when a step fails."""

from dataclasses import replace

import pytest
from packaging.version import Version

from dlpatch.base.toml import read_toml
from dlpatch.errors import DlpatchError
from dlpatch.releases.catalogue import load_matrix
from tests.support.processes import ROOT
from tools.add_release import restored_on_failure, with_release

FILE = ROOT / "dlpatch/releases/releases.toml"
VLLM = load_matrix().engines["vllm"]


def test_only_that_engines_list_changes(tmp_path):
    (tmp_path / "new.toml").write_text(with_release(FILE.read_text(), VLLM, Version("0.30.5")))
    expected = read_toml(FILE)
    expected["engines"]["vllm"]["releases"] = sorted([*VLLM.releases, "0.30.5"], key=Version)
    assert read_toml(tmp_path / "new.toml") == expected


@pytest.mark.parametrize(
    ("version", "size", "words"), [(VLLM.newest, 99, "already"), ("0.1", 99, "window"), ("99", 1, "window")]
)
def test_a_release_that_does_not_belong_is_refused(version, size, words):
    with pytest.raises(DlpatchError, match=words):
        with_release("", replace(VLLM, window=replace(VLLM.window, size=size)), Version(version))


def test_an_interruption_puts_the_files_back(tmp_path):
    (path := tmp_path / "lock").write_text("before")
    with pytest.raises(KeyboardInterrupt), restored_on_failure([path]):
        path.write_text("after")
        raise KeyboardInterrupt
    assert path.read_text() == "before"
