"""Records what runs of the engine suite showed, and generates the evidence of the matrix from that record.

The suite appends the result of each test to a log. `--record` merges such logs into
tests/engines/evidence.json. From that file alone, this tool writes dlpatch/releases/evidence.toml.
Run `python -m tools.docs` afterwards.
"""

import argparse
import json
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path

from packaging.version import Version

from dlpatch.base.versions import release
from dlpatch.releases.catalogue import EVIDENCE, EVIDENCE_FILE, Matrix, load_matrix

__all__ = ["RECORD_FILE", "Record", "Setup", "cells_text", "merge", "read_logs", "read_record", "record_text"]

RECORD_FILE = Path(__file__).parents[1] / "tests/engines/evidence.json"

_HEADER = """\
# Written by `python -m tools.evidence` from the recorded runs of the engine suite. Do not edit it.
# A cell that is not listed here has `static` evidence. The preferred torch version comes first.
"""


@dataclass(frozen=True)
class Setup:
    """A setup is what the suite ran on."""

    engine: str
    version: str
    vendor: str
    evidence: str  # "hardware", "simulated" or "contract"
    torch: str | None  # None if the run did not record it
    card: str | None = None  # the name of the real card, if there was one


#: For each setup and model family, this says whether all tests of that family passed.
Record = dict[Setup, dict[str, bool]]


def read_record(path: Path = RECORD_FILE) -> Record:
    record: Record = {}
    for run in json.loads(path.read_text(encoding="utf-8")):
        families = dict.fromkeys(run.pop("passed"), True) | dict.fromkeys(run.pop("failed"), False)
        record[Setup(**run)] = families
    return record


def read_logs(paths: Iterable[Path]) -> Record:
    """Reads logs of the suite. A test that ran several times counts with its last result."""
    latest: dict[tuple[Setup, str], dict[str, bool]] = defaultdict(dict)
    for path in paths:
        for result in map(json.loads, path.read_text(encoding="utf-8").splitlines()):
            version, torch = str(release(result["version"])), Version(result["torch"]).base_version
            setup = Setup(
                result["engine"], version, result["vendor"], result["evidence"], torch, result.get("card")
            )
            latest[setup, result["family"]][result["test"]] = result["passed"]
    record: Record = {}
    for (setup, family), tests in latest.items():
        record.setdefault(setup, {})[family] = all(tests.values())
    return record


def merge(old: Record, new: Record, matrix: Matrix) -> Record:
    """Returns the old record with the new results. It keeps only releases and vendors of the matrix."""
    return {
        setup: old.get(setup, {}) | new.get(setup, {})
        for setup in old | new
        if setup.vendor in matrix.vendors and setup.version in matrix.engines[setup.engine].releases
    }


def record_text(record: Record) -> str:
    """Returns the record as JSON with one sorted line for each setup, so that its diffs are short."""
    lines = []
    for setup in sorted(record, key=lambda s: (s.engine, Version(s.version), s.vendor, str(s))):
        passed = sorted(family for family, has_passed in record[setup].items() if has_passed)
        failed = sorted(record[setup].keys() - set(passed))
        fields = {name: value for name, value in asdict(setup).items() if value or name != "card"}
        lines.append(json.dumps(fields | {"passed": passed, "failed": failed}))
    return "[\n" + ",\n".join(lines) + "\n]\n"


def cells_text(record: Record, matrix: Matrix) -> str:
    """Returns the content of evidence.toml. A cell gets the strongest evidence with which a family passed."""
    passing: dict[tuple[str, str, str], list[Setup]] = defaultdict(list)
    for setup, families in record.items():
        if any(families.values()):
            passing[setup.engine, setup.version, setup.vendor].append(setup)
    lines = []
    for engine in matrix.engines.values():
        lines += ["", f"[{engine.name}]"]
        for version in engine.releases:
            for vendor in matrix.vendors:
                if setups := passing[engine.name, version, vendor]:
                    lines.append(f'"{version}".{vendor} = {_cell(setups, matrix.default_torch)}')
    return _HEADER + "\n".join(lines) + "\n"


def _cell(setups: list[Setup], default_torch: str) -> str:
    evidence = min((setup.evidence for setup in setups), key=list(EVIDENCE).index)
    tried = {setup.torch for setup in setups if setup.torch and setup.evidence == evidence}
    torch = sorted(tried, key=lambda version: (version == default_torch, Version(version)), reverse=True)
    cards = sorted({setup.card for setup in setups if setup.card and setup.evidence == evidence})
    named = f", cards = {json.dumps(cards)}" if cards else ""
    return f'{{ evidence = "{evidence}", torch = {json.dumps(torch)}{named} }}'


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.evidence", description=__doc__)
    parser.add_argument(
        "--record",
        nargs="+",
        type=Path,
        default=[],
        metavar="LOG",
        help="first record these logs, such as ~/.cache/dlpatch-tests/results.jsonl",
    )
    logs = parser.parse_args().record
    try:
        new = read_logs(logs)
    except (OSError, ValueError, KeyError, TypeError) as error:
        parser.error(f"Cannot read the log of the suite ({error!r}). Delete it, and run the suite again.")
    matrix = load_matrix()
    record = merge(read_record(), new, matrix)
    for setup, families in new.items():
        failed = ", ".join(sorted(family for family, has_passed in families.items() if not has_passed))
        outcome = f"{sum(families.values())} passed" + (f"; FAILED: {failed}" if failed else "")
        if setup not in record:
            outcome = "not recorded, because it is not in releases.toml"
        print(f"{setup.engine} {setup.version}, {setup.vendor}, torch {setup.torch}: {outcome}")
    RECORD_FILE.write_text(record_text(record), encoding="utf-8")
    EVIDENCE_FILE.write_text(cells_text(record, matrix), encoding="utf-8")


if __name__ == "__main__":
    main()
