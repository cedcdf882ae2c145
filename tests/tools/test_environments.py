"""What keeps an environment from being installed or compiled twice, and what a distribution leaves out."""

import os
import py_compile
import shutil
import tarfile
from pathlib import Path

import pytest

from tests.support.processes import ROOT, python
from tools.bytecode import borrow_bytecode


def test_bytecode_is_borrowed_only_for_the_very_same_source(tmp_path):
    old, new = (tmp_path / name / "lib/python3/site-packages" for name in ("old", "new"))
    for folder in (old, new):
        folder.mkdir(parents=True)
    for name in ("same", "other", "absent"):
        (old / f"{name}.py").write_text("x = 1")
        py_compile.compile(old / f"{name}.py", old / f"__pycache__/{name}.cpython-3.pyc")
    os.link(old / "same.py", new / "same.py")
    (new / "other.py").write_text("x = 2")
    borrow_bytecode(tmp_path / "new", [tmp_path / "old"])
    assert [path.name for path in new.glob("__pycache__/*")] == ["same.cpython-3.pyc"]


@pytest.mark.build
def test_the_source_distribution_has_no_tests_tools_or_ci_data(tmp_path):
    """A wheel is built from these files, so it cannot have more."""
    generated = shutil.ignore_patterns(
        ".git", ".nox", ".venv", ".*_cache", "build", "*.egg-info", "__pycache__"
    )
    source = shutil.copytree(ROOT, tmp_path / "source", ignore=generated)
    python("-m", "build", "--sdist", "--no-isolation", "--outdir", tmp_path, source)
    with tarfile.open(*tmp_path.glob("*.tar.gz")) as archive:
        paths = [Path(name).parts[1:] for name in archive.getnames()]
    assert {parts[0] for parts in paths if len(parts) > 1} == {
        "dlpatch",
        "_dlpatch_entry",
        "dlpatch.egg-info",
    }
