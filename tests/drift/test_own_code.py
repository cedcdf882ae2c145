"""A cached verdict or reading expires when the code of dlpatch that decided it changes."""

import ast
import os
import shutil

import pytest

from dlpatch.drift.source.own_code import own_code_stamps
from tests.support.processes import ROOT

CORE = "def f(a): return a"


def imported_files(file):
    """Yields the files of dlpatch that a file imports, also inside functions."""
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            modules = [node.module, *(f"{node.module}.{alias.name}" for alias in node.names)]
        elif isinstance(node, ast.Import):
            modules = [alias.name for alias in node.names]
        else:
            continue
        paths = [ROOT / f"{module.replace('.', '/')}.py" for module in modules]
        yield from (path for path in paths if path.is_file())


def test_every_file_that_drift_imports_is_stamped():
    reached = list((ROOT / "dlpatch/drift").rglob("*.py"))
    for file in reached:
        reached += set(imported_files(file)) - set(reached)
    assert ROOT / "dlpatch/base/signatures.py" in reached
    reached += (ROOT / "dlpatch/releases").glob("*.toml")
    assert set(map(str, reached)) - own_code_stamps().keys() == set()


@pytest.fixture
def copy(lock_once, shop):
    """Makes the workshop run a copy of dlpatch, which a test can edit."""
    lock_once('pack.watch("toy.core:f")', CORE)
    for package in ("dlpatch", "_dlpatch_entry"):
        shutil.copytree(ROOT / package, shop.root / "copy" / package)
    shop.env["PYTHONPATH"] = os.pathsep.join([str(shop.root / "site"), str(shop.root / "copy")])
    return shop.root / "copy/dlpatch"


def append(file, code):
    file.write_text(f"{file.read_text(encoding='utf-8')}\n{code}\n", encoding="utf-8")


@pytest.mark.slow
def test_a_verdict_expires_when_code_outside_drift_changes(shop, copy):
    shop.install("2.0", CORE)
    assert "toy 2.0 runs untested" in shop.python("import acme, toy").stderr
    append(copy / "releases/catalogue.py", "def load_matrix(): raise SystemExit('judged again')")
    assert "judged again" in shop.python("import acme, toy").stderr


@pytest.mark.slow
def test_a_reading_expires_when_the_reader_changes(shop, copy, server):
    assert shop.check("toy==1.0").returncode == 0
    append(copy / "drift/source/syntax.py", "def code_hash(nodes): return 'other'")
    assert "body  toy.core:f" in shop.check("toy==1.0").stdout
