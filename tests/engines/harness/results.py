"""Each run notes how its tests of a model family ended, as evidence for the table in docs/models.md."""

import json
from collections import defaultdict

from tests.engines.harness.storage import cache_folder

LOG = cache_folder() / "results.jsonl"


def note(engine, version, vendor, evidence, family, test, passed):
    LOG.parent.mkdir(parents=True, exist_ok=True)
    with LOG.open("a") as log:
        log.write(json.dumps([engine, version, vendor, evidence, family, test, passed]) + "\n")


def verdicts() -> dict[tuple[str, str, str, str, str], bool]:
    """By (engine, version, vendor, evidence, family): whether each of its tests passed when it last ran."""
    latest = defaultdict(dict)
    for line in LOG.read_text().splitlines() if LOG.exists() else []:
        *cell, test, passed = json.loads(line)
        latest[tuple(cell)][test] = passed
    return {cell: all(tests.values()) for cell, tests in latest.items()}
