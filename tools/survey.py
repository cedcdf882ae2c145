"""Records what runs of the architecture survey showed, in tests/engines/survey/results.json.

The survey appends each pair's outcome to a log. A pair that ran several times counts with its last outcome.
Run `python -m tools.docs` afterwards.
"""

import argparse
import json
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import TypedDict

from dlpatch.base.versions import release
from dlpatch.releases.catalogue import Matrix, load_matrix

__all__ = ["RECORD_FILE", "Record", "Survey", "merge", "read_record", "record_text"]

RECORD_FILE = Path(__file__).parents[1] / "tests/engines/survey/results.json"
_LONGEST_DETAIL = 200


class Survey(TypedDict):
    """The survey of one release on the cpu vendor."""

    version: str
    results: dict[str, list[str]]  # the outcome and its detail, by architecture


#: By engine.
Record = dict[str, Survey]


def read_record(path: Path = RECORD_FILE) -> Record:
    record: Record = json.loads(path.read_text(encoding="utf-8"))
    return record


def merge(old: Record, lines: Iterable[str], matrix: Matrix) -> Record:
    """Returns the record with the logged outcomes. A newer release replaces all results of an older one."""
    record = {
        engine: Survey(version=it["version"], results=dict(it["results"])) for engine, it in old.items()
    }
    for result in map(json.loads, lines):
        engine, version = result["engine"], str(release(result["version"]))
        if result["vendor"] != "cpu" or version != matrix.engines[engine].newest:
            continue
        if engine not in record or record[engine]["version"] != version:
            record[engine] = Survey(version=version, results={})
        # Folders differ between machines.
        detail = re.sub(r"(?<![\w.])/(?:[\w.@+-]+/)+", "", result["detail"])[:_LONGEST_DETAIL]
        record[engine]["results"][result["architecture"]] = [result["outcome"], detail]
    return record


def record_text(record: Record) -> str:
    """Returns the record as JSON with one sorted line for each pair, so that its diffs are short."""
    parts = []
    for engine, survey in sorted(record.items()):
        lines = [f"  {json.dumps(name)}: {json.dumps(it)}" for name, it in sorted(survey["results"].items())]
        parts.append(f'"{engine}": {{"version": "{survey["version"]}", "results": {{\n' + ",\n".join(lines))
    return "{\n" + ",\n".join(f"{part}\n}}}}" for part in parts) + "\n}\n"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.survey", description=__doc__)
    parser.add_argument(
        "--record",
        nargs="+",
        type=Path,
        required=True,
        metavar="LOG",
        help="the logs to record, such as ~/.cache/dlpatch-tests/survey.jsonl",
    )
    logs, old = parser.parse_args().record, read_record()
    try:
        lines = [line for log in logs for line in log.read_text(encoding="utf-8").splitlines()]
        record = merge(old, lines, load_matrix())
    except (OSError, ValueError, KeyError, TypeError) as error:
        parser.error(f"Cannot read the log of the survey ({error!r}). Delete it, and run the survey again.")
    RECORD_FILE.write_text(record_text(record), encoding="utf-8")
    for engine, survey in record.items():
        counts = Counter(outcome for outcome, _ in survey["results"].values())
        print(f"{engine} {survey['version']}: " + ", ".join(f"{n} {it}" for it, n in counts.most_common()))


if __name__ == "__main__":
    main()
