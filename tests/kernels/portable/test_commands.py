"""`verify`, `status` and the benchmark, on a vendor that has only the tier."""

import json
import os
import re

import pytest

from tests.support.processes import ROOT, python
from tests.vendors.example import announce_vendor


@pytest.fixture
def run(tmp_path):
    announce_vendor(tmp_path, "interpreted", f"{__package__}.host_vendor")
    path = os.pathsep.join(map(str, [tmp_path, ROOT]))
    return lambda *words, **more: python("-m", *words, "--vendor=interpreted", PYTHONPATH=path, **more).stdout


def test_verify_says_which_cases_ran_on_triton(run):
    lines = run("dlpatch", "verify", "--op", "rms_norm,draw").splitlines()
    assert "(interpreter)" in lines[0] and lines[1] == "kernels: Triton's, then the reference"
    assert {line.split("  ")[-1] for line in lines if line.startswith("rms_norm")} == {"ok (Triton)"}
    assert {line.split("  ")[-1] for line in lines if line.startswith("draw")} == {"ok (reference only)"}


def test_status_shows_the_tiers_and_the_switch_reaches_verify(run):
    assert "Triton's, then the reference" in run("dlpatch", "status")
    record = json.loads(run("dlpatch", "verify", "--op", "rms_norm", "--json", DLPATCH_TRITON="off"))
    assert {(each["kernel_cases"], each["triton_cases"]) for each in record["results"]} == {(0, 0)}


def test_the_benchmark_gives_every_ratio_with_graphs_and_no_fallback(run):
    lines = run("benchmarks.card", "--toy").splitlines()
    rows = [re.split(r"\s\s+", line) for line in lines[4:]]
    of_each = ["decode attention"] * 2 + ["norm"], ["prefill attention", "decoding", "decoding"]
    expected = [*of_each[0], *of_each[1], *of_each[0], "experts", "experts", *of_each[1]]
    assert [row[1].partition(",")[0] for row in rows] == expected
    assert {(row[2], row[4]) for row in rows} == {
        *(("bandwidth", "0.7"), ("torch's fused attention", "0.7")),
        *(("reading the weights", "0.7"), ("the reference", "5.0")),
    }
    for _, _, _, ratio, goal, verdict in rows:
        assert verdict == ("met" if float(ratio) > float(goal) else "MISSED") or float(ratio) == float(goal)
