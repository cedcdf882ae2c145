"""The evidence in the matrix is what the recorded runs of the suite showed, and no more."""

import json
from importlib import metadata

import pytest

from dlpatch.base.toml import read_toml
from dlpatch.releases.catalogue import EVIDENCE_FILE, load_matrix
from tests.engines.harness import results
from tests.support.processes import ROOT, dlpatch, python
from tests.support.workshop import write_files
from tools.evidence import RECORD_FILE, Setup, cells_text, merge, read_logs, read_record, record_text

MATRIX = load_matrix()
CARD, OTHER_CARD = MATRIX.vendors[1:3]
OLDEST = MATRIX.engines["vllm"].window.oldest


def setup(vendor="cpu", evidence="hardware", torch="2.9.0", version=OLDEST):
    return Setup("vllm", version, vendor, evidence, torch)


@pytest.fixture
def cells(tmp_path):
    """Returns the cells of vLLM's oldest release that a record gives."""

    def cells(record):
        (tmp_path / "evidence.toml").write_text(cells_text(record, MATRIX))
        return read_toml(tmp_path / "evidence.toml")["vllm"].get(OLDEST, {})

    return cells


def test_the_shipped_evidence_is_generated_from_the_record():
    shipped = EVIDENCE_FILE.read_text(encoding="utf-8")
    assert shipped == cells_text(read_record(), MATRIX), "run `python -m tools.evidence`"


def test_the_command_claims_nothing_without_a_recorded_pass():
    runs = [run for run in json.loads(RECORD_FILE.read_text(encoding="utf-8")) if run["passed"]]
    claims = [c for c in json.loads(dlpatch("matrix", "--json").stdout)["cells"] if c["evidence"] != "static"]
    assert claims
    for cell in claims:
        keys = ("engine", "version", "vendor", "evidence")
        matching = [run for run in runs if all(run[key] == cell[key] for key in keys)]
        assert matching, cell
        assert set(cell["torch"]) <= {run["torch"] for run in matching}, cell


def test_a_family_passes_if_each_of_its_tests_passed_when_it_last_ran(tmp_path, monkeypatch):
    monkeypatch.setattr(results, "LOG", tmp_path / "results.jsonl")
    for family, test, passed in [
        ("llama", "greedy", False),
        ("llama", "greedy", True),
        ("qwen2", "greedy", False),
        ("qwen2", "server", True),
    ]:
        results.note("vllm", f"{OLDEST}+cpu", "cpu", "hardware", family, test, passed)
    torch = metadata.version("torch").partition("+")[0]
    assert read_logs([results.LOG]) == {setup(torch=torch): {"llama": True, "qwen2": False}}


def test_a_failure_in_a_fixture_counts_against_the_family(tmp_path):
    conftest = """
        from types import SimpleNamespace
        from tests.engines import conftest as suite
        from tests.engines.conftest import pytest_runtest_makereport

        def pytest_configure(config):
            suite.SUITE, suite.results.LOG = config.rootpath, config.rootpath / "results.jsonl"
            config.stash[suite.TARGET] = SimpleNamespace(
                engine="pytest", vendor="cpu", evidence="hardware", chip=None, card=None, shared_output=str
            )
    """
    tests = """
        import pytest

        @pytest.fixture
        def engine(family):
            assert family != "fails_to_start"
            if family == "skipped":
                pytest.skip()
            yield
            assert family != "fails_to_stop"

        @pytest.mark.parametrize("family", ["works", "fails_to_start", "fails_to_stop", "skipped"])
        def test_tokens(engine): ...
    """
    write_files(tmp_path, {"conftest.py": conftest, "test_suite.py": tests, "pytest.ini": ""})
    python("-m", "pytest", code=1, cwd=tmp_path, PYTHONPATH=ROOT, PYTEST_DISABLE_PLUGIN_AUTOLOAD=1)
    (families,) = read_logs([tmp_path / "results.jsonl"]).values()
    assert families == {"works": True, "fails_to_start": False, "fails_to_stop": False}


def test_recording_replaces_only_what_ran_again(tmp_path):
    old = {setup(): {"llama": True, "awq": True}, setup(OTHER_CARD, "contract", None): {"llama": True}}
    new = {setup(): {"awq": False}, setup(version="0.0.1"): {"llama": True}, setup("acme"): {"llama": True}}
    (tmp_path / "record.json").write_text(record_text(merge(old, new, MATRIX)))
    assert read_record(tmp_path / "record.json") == old | {setup(): {"llama": True, "awq": False}}


def test_a_run_without_a_pass_gives_no_evidence(cells):
    assert cells({setup(): {"llama": False}}) == {}


def test_a_cell_names_the_cards_that_passed(cells, tmp_path, monkeypatch):
    monkeypatch.setattr(results, "LOG", tmp_path / "log")
    for card, passed in (("Card 100", True), ("Card 200", False)):
        results.note("vllm", OLDEST, CARD, "hardware", "llama", "a test", passed, card)
    (tmp_path / "record").write_text(record_text(read_logs([results.LOG])))
    assert cells(read_record(tmp_path / "record"))[CARD]["cards"] == ["Card 100"]


def test_a_cell_has_the_strongest_evidence_and_only_its_torch_versions(cells):
    passed = {"llama": True}
    record = {
        setup(CARD, "contract", "2.1.0"): passed,
        setup(CARD, "hardware", "2.2.0"): {"llama": False},
        **{setup(CARD, "simulated", torch): passed for torch in (None, "2.8.0", "99.0.0")},
        setup(CARD, "simulated", MATRIX.default_torch): passed,
    }
    assert cells(record) == {
        CARD: {"evidence": "simulated", "torch": [MATRIX.default_torch, "99.0.0", "2.8.0"]}
    }
