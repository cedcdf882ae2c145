"""Logs how each test of a model family ended. `python -m tools.evidence --record` reads the log."""

import json
import os
from importlib import metadata
from pathlib import Path

from tests.engines.harness.storage import cache_folder

LOG = Path(os.environ.get("ENGINE_SUITE_RESULTS") or cache_folder() / "results.jsonl")


def note(engine, version, vendor, evidence, family, test, passed, card=None):
    setup = {"engine": engine, "version": version, "vendor": vendor, "evidence": evidence, "card": card}
    result = setup | {"torch": metadata.version("torch"), "family": family, "test": test, "passed": passed}
    LOG.parent.mkdir(parents=True, exist_ok=True)
    with LOG.open("a") as log:
        log.write(json.dumps(result) + "\n")
