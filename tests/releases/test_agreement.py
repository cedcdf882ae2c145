"""The data file, the locks, the real releases and `dlpatch matrix` agree."""

import json
import shutil

import pytest
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from dlpatch.base.toml import read_toml
from dlpatch.releases.catalogue import EVIDENCE, load_matrix
from tests.support.processes import ROOT, dlpatch
from tools.rows import load_rows

MATRIX = load_matrix()
LOCKS = sorted((ROOT / "dlpatch").rglob("*.lock"))
RELOCK = "run `dlpatch lock --supported ENGINE --pack dlpatch`"


@pytest.mark.parametrize("path", LOCKS, ids=lambda path: path.stem)
def test_the_locked_releases_are_the_supported_ones(path):
    lock = read_toml(path)
    assert [entry["version"] for entry in lock["releases"]] == list(
        MATRIX.engines[lock["engine"]].releases
    ), RELOCK


@pytest.mark.network
@pytest.mark.slow
@pytest.mark.parametrize("engine", MATRIX.engines)
def test_the_release_of_every_row_is_as_it_was_locked(engine):
    releases = sorted({f"{engine}=={row.version}" for row in load_rows() if row.engine == engine})
    done = dlpatch("check", *releases, "--json", cwd=ROOT, code=None)
    seams = json.loads(done.stdout)["seams"]
    assert [(s["version"], s["seam"], s["detail"]) for s in seams if s["verdict"] != "ok"] == [], RELOCK
    assert done.returncode == 0, done.stderr
    assert sorted({f"{engine}=={seam['version']}" for seam in seams if seam["pack"] == engine}) == releases


@pytest.mark.network
@pytest.mark.long
@pytest.mark.parametrize("engine", MATRIX.engines)
def test_locking_every_supported_release_again_changes_nothing(engine, tmp_path):
    shutil.copytree(ROOT / "dlpatch", tmp_path / "dlpatch")
    done = dlpatch("lock", "--supported", engine, "--pack", "dlpatch", cwd=tmp_path, timeout=900)
    assert {line.split()[0] for line in done.stdout.splitlines()} == {"Unchanged:"}, RELOCK
    assert done.stderr == ""


@pytest.mark.network
@pytest.mark.long
@pytest.mark.parametrize("engine", MATRIX.engines.values(), ids=MATRIX.engines)
def test_the_seams_that_keep_a_release_out_are_refused_in_it(engine):
    assert not engine.kept_out.keys() & engine.releases.keys()
    for version, named in engine.kept_out.items():
        done = dlpatch("check", f"{engine.name}=={version}", "--json", cwd=ROOT, code=None)
        seams = json.loads(done.stdout)["seams"]
        assert named
        assert set(named) <= {seam["seam"] for seam in seams if seam["refused"]}, version


@pytest.mark.parametrize("engine", MATRIX.engines.values(), ids=MATRIX.engines)
def test_the_supported_releases_lie_in_the_window(engine):
    assert len(engine.releases) <= engine.window.size, "drop the oldest release"
    assert next(iter(engine.releases)) == engine.window.oldest


@pytest.mark.parametrize("needs", MATRIX.needs, ids=range(len(MATRIX.needs)))
def test_every_list_of_requirements_is_well_formed_and_in_use(needs):
    for text in (*needs.packages, *needs.without_dependencies, *needs.beside_torch):
        assert Requirement(text.format(torch="2.0.0", torchvision="0.15")).name != "torch"
    releases = [v for name, e in MATRIX.engines.items() for v in e.releases if needs.engine in (None, name)]
    assert list(SpecifierSet(needs.versions).filter(releases))


def test_the_command_shows_every_cell():
    cells = json.loads(dlpatch("matrix", "--json").stdout)["cells"]
    lines = [line.split() for line in dlpatch("matrix").stdout.splitlines()]
    assert {cell["evidence"] for cell in cells} <= EVIDENCE.keys()
    for engine in MATRIX.engines.values():
        for version in engine.releases:
            evidence = [engine.cell(version, vendor).evidence for vendor in MATRIX.vendors]
            assert [
                c["evidence"] for c in cells if (c["engine"], c["version"]) == (engine.name, version)
            ] == evidence
            assert [engine.name, version, *evidence] in [line[: 2 + len(evidence)] for line in lines]
