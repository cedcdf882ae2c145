"""The package works when it is installed outside the checkout."""

import json
import shutil
import sys

import pytest

from tests.support.processes import ROOT
from tests.support.project import PLUS_ONE

pytestmark = [pytest.mark.build, pytest.mark.network]

PACKAGES = ("dlpatch", "_dlpatch_entry")
BUILD_FILES = ("pyproject.toml", "setup.py", "MANIFEST.in", "README.md", "LICENSE", ".gitignore")


@pytest.fixture
def source(project):
    """A copy of the checkout, so that building leaves nothing in the real one."""
    folder = project.root / "source"
    for package in PACKAGES:
        shutil.copytree(ROOT / package, folder / package, ignore=shutil.ignore_patterns("__pycache__"))
    for name in BUILD_FILES:
        shutil.copy(ROOT / name, folder)
    return folder


def install_and_use(project, source, requirement):
    programs = project.root / "environment" / "bin"
    project.run(sys.executable, "-m", "venv", programs.parent)
    project.run(programs / "pip", "install", requirement, PYTHONPATH=None)

    (installed,) = programs.parent.glob("lib/python*/site-packages")
    needed = (".py", ".toml", ".lock", ".typed", ".c", ".h")
    files = [path.relative_to(source) for name in PACKAGES for path in (source / name).rglob("*")]
    assert [file for file in files if file.suffix in needed and not (installed / file).exists()] == []
    assert (installed / "dlpatch/vendors/cpu/_kernels.so").exists()
    shutil.rmtree(source)

    project.pack(PLUS_ONE)
    code = "import toy, dlpatch; print(toy.scale(1), dlpatch.__file__)"
    result = project.run(
        programs / "dlpatch", "run", "--", programs / "python", "-c", code, DLPATCH_PACKS="acme"
    )
    assert result.stdout == f"3 {installed / 'dlpatch' / '__init__.py'}\n"
    assert json.loads(project.run(programs / "dlpatch", "status", "--json").stdout)["vendor"] == "cpu"
    assert "lmdeploy" in project.run(programs / "dlpatch", "matrix").stdout


def test_from_a_built_wheel(project, source):
    project.run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", "dist", source)
    (wheel,) = (project.root / "dist").iterdir()
    install_and_use(project, source, wheel)


@pytest.mark.long
def test_from_a_git_url(project, source):
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message", "Copy"]):
        project.run(*git, *command)
    install_and_use(project, source, f"git+{source.as_uri()}")
