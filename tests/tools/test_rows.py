"""The rows agree with the supported releases, and the workflows take their jobs from the data files."""

import json
import os
import re
import sys

import pytest

from dlpatch.releases.catalogue import load_matrix
from tests.support.processes import ROOT, run
from tools.rows import load_rows

MATRIX = load_matrix()
ROWS = load_rows()


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row.name)
def test_a_row_is_a_cell_of_the_matrix(row):
    assert row.version in MATRIX.engines[row.engine].releases
    assert row.vendor in MATRIX.vendors
    assert [other.name for other in ROWS].count(row.name) == 1


def test_make_test_runs_the_newest_release_of_each_engine():
    short = {(row.engine, row.version) for row in ROWS if row.in_make_test and row.vendor == "cpu"}
    assert short == {(name, engine.newest) for name, engine in MATRIX.engines.items()}


@pytest.mark.parametrize(
    ("workflow", "names"),
    [("matrix", json.dumps([row.name for row in ROWS])), ("upstream", " ".join(sorted(MATRIX.engines)))],
    ids=["matrix", "upstream"],
)
def test_the_workflows_take_their_jobs_from_the_data_files(tmp_path, workflow, names):
    text = (ROOT / f".github/workflows/{workflow}.yml").read_text(encoding="utf-8")
    assert not re.search("|".join(MATRIX.engines), text)
    (step,) = re.findall(r".*names=.*GITHUB_OUTPUT.*", text)
    path = os.pathsep.join([os.path.dirname(sys.executable), os.defpath])
    run("sh", "-c", step, cwd=ROOT, GITHUB_OUTPUT=tmp_path / "output", PATH=path)
    assert (tmp_path / "output").read_text() == f"names={names}\n"
