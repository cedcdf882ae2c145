"""Fills the environments of noxfile.py, and leaves one alone if nothing that it was made from has changed."""

import fcntl
import hashlib
import os
import runpy
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import nox

from dlpatch.base.toml import read_toml
from tools.bytecode import borrow_bytecode

__all__ = ["find_python", "group", "install"]

ROOT = Path(__file__).parents[1]
PYPROJECT = read_toml(ROOT / "pyproject.toml")


def find_python(version: str) -> str:
    """Returns pyenv's interpreter of that version, which its shims hide, or else leaves the search to nox."""
    versions = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv") / "versions"
    return str(max(versions.glob(f"{version}.*/bin/python"), default=version))


def group(name: str) -> Sequence[str]:
    """Returns the requirements of a dependency group in pyproject.toml."""
    return nox.project.dependency_groups(PYPROJECT, name)


def install(
    session: nox.Session, *packages: str, engine: Sequence[str] = (), without_dependencies: Sequence[str] = ()
) -> None:
    """Installs dlpatch, then `dlpatch install *engine`, then the packages."""
    environment = Path(session.virtualenv.location).absolute()
    stamp, key = environment / "inputs.sha256", _hash_inputs(packages, engine, without_dependencies)
    checkout_lock = environment.parent / "checkout.lock"
    with _locked(checkout_lock):
        _build_kernels(session)
    with _locked(environment / "install.lock"):
        if stamp.exists() and stamp.read_text() == key:
            return
        stamp.unlink(missing_ok=True)
        # An editable install writes into the checkout.
        with _locked(checkout_lock):
            session.install("--editable", ".")
        if engine:
            session.run_install("dlpatch", "install", *engine)
        if packages:
            session.install(*packages)
        if without_dependencies:
            session.install("--no-deps", *without_dependencies)
        borrow_bytecode(environment, set(environment.parent.iterdir()) - {environment})
        # With `nox --no-install`, this is skipped together with the steps above.
        if session.run_install(sys.executable, "-c", "", external=True, log=False):
            stamp.write_text(key)


def _hash_inputs(packages: Sequence[str], engine: Sequence[str], without_dependencies: Sequence[str]) -> str:
    files = [ROOT / "setup.py"]
    if engine:
        files += [ROOT / "dlpatch/releases/releases.toml", *sorted(ROOT.glob("dlpatch/install/*.py"))]
    inputs = [
        ROOT,
        packages,
        engine,
        without_dependencies,
        PYPROJECT["project"],
        PYPROJECT["tool"]["setuptools"],
    ]
    return hashlib.sha256(repr([*inputs, *map(Path.read_bytes, files)]).encode()).hexdigest()


def _build_kernels(session: nox.Session) -> None:
    """Compiles the cpu vendor's library if its sources have changed, which needs no new install."""
    folder = ROOT / "dlpatch/vendors/cpu"
    compiler = runpy.run_path(str(folder / "compiler.py"))
    try:
        compiler["build"](folder / compiler["LIBRARY_NAME"])
    except compiler["BuildFailed"] as error:
        session.error(f"The cpu vendor's kernels did not compile: {error}")


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    """Keeps out the sessions that run beside this one."""
    with path.open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield
