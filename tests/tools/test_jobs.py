"""The queue behind `make test` and `make matrix`, and the slice of the long tests."""

import json
import re
import sys

import pytest

from tests.support.processes import ROOT, python
from tools.jobs import Job, matrix_jobs, run_jobs, short_jobs, slice_job


class Script(Job):
    def command(self):
        return [sys.executable, "-c", *self.arguments]


def test_jobs_run_side_by_side_and_each_output_comes_whole(tmp_path, capsys):
    def meeting(me, other):
        """Each of two jobs prints, waits until the other has printed, and prints again."""
        code = f"""
import os, time
print("{me}1", flush=True)
open("{tmp_path}/{me}", "w")
deadline = time.monotonic() + 60
while not os.path.exists("{tmp_path}/{other}"):
    assert time.monotonic() < deadline
    time.sleep(0.01)
print("{me}2")
"""
        return Script(me, [code])

    assert run_jobs([meeting("a", "b"), meeting("b", "a")], workers=2)
    output = capsys.readouterr().out
    assert "a1\na2\n" in output and "b1\nb2\n" in output


def test_a_failure_fails_the_run_and_stops_no_other_job(capsys):
    assert not run_jobs([Script("bad", ["exit(3)"]), Script("good", ["pass"])], workers=1)
    summary = capsys.readouterr().out.partition("Summary")[2]
    assert re.search(r"FAILED .* bad", summary) and re.search(r"passed .* good", summary)
    assert "1 of 2 jobs passed" in summary


def test_every_job_is_a_session_and_the_workflow_runs_those_that_are_no_row():
    listed = json.loads(python("-m", "nox", "--list", "--json", "--keywords", "not nothing", cwd=ROOT).stdout)
    slices = {slice_job(str(seed)).session for seed in range(100)}
    assert {job.session for job in short_jobs() + matrix_jobs()} | slices <= {
        one["session"] for one in listed
    }
    assert slices == {"long", *(job.session for job in short_jobs() if job.session.startswith("test("))}
    workflow = (ROOT / ".github/workflows/matrix.yml").read_text(encoding="utf-8")
    others = {job.session for job in matrix_jobs() if not job.session.startswith("matrix(")}
    assert set(re.findall(r"{ session: ([^,]+),", workflow)) == others


def test_an_unknown_row_is_refused_before_any_job_starts():
    done = python("-m", "tools.jobs", "matrix", "vllm-0.1", cwd=ROOT, code=2)
    assert "There is no row vllm-0.1" in done.stderr and not done.stdout


@pytest.mark.slow
def test_a_slice_begins_where_its_seed_says_and_ends_on_time(tmp_path):
    (tmp_path / "test_many.py").write_text(
        "import pytest\n@pytest.mark.parametrize('number', range(50))\ndef test(number): pass\n"
    )

    def passed(seed):
        options = ["-p", "tests.conftest", "-v", "--slice", seed, "--slice-seconds", "0"]
        output = python(
            "-m", "pytest", *options, cwd=tmp_path, PYTHONPATH=ROOT, PYTEST_DISABLE_PLUGIN_AUTOLOAD=1
        ).stdout
        (only,) = re.findall(r"test\[(\d+)\] PASSED", output)
        return only

    assert passed("one") == passed("one") != passed("two")
