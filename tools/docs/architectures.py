"""Generates the tables of architectures from the record of the survey."""

from collections import Counter

from dlpatch.releases.catalogue import load_matrix
from tools.docs.markdown import table
from tools.survey import Record, read_record

__all__ = ["cell", "counts", "results"]

_MEANINGS = {
    "right": "The greedy tokens and their logprobs are transformers'.",
    "refused": "The start stops with an error that names what dlpatch has no op for.",
    "other layout": "The engine reads only the publisher's form of the checkpoint, on any device, and "
    "transformers saves another. So the pair is not tested.",
    "wrong": "**It runs without a warning, and its answers differ from transformers'.**",
    "crashed": "It fails with an error that is no refusal.",
    "wrongly refused": "It is refused, for a cause that should not stop it.",
    "no checkpoint": "The survey could not build or run it in transformers, so nothing is known.",
}
# The details of the other outcomes are error messages, which only the record shows.
_WITH_DETAIL = ("right", "refused")


def counts() -> str:
    record = _in_order(read_record())
    counters = [Counter(outcome for outcome, _ in survey["results"].values()) for survey in record.values()]
    rows = [
        [f"`{outcome}`", meaning, *(str(counter[outcome]) for counter in counters)]
        for outcome, meaning in _MEANINGS.items()
    ]
    return table(["Outcome", "Meaning", *_releases(record)], rows)


def results() -> str:
    record = _in_order(read_record())
    names = sorted({name for survey in record.values() for name in survey["results"]}, key=str.lower)
    rows = [[name, *(cell(survey["results"].get(name)) for survey in record.values())] for name in names]
    return table(["Architecture", *_releases(record)], rows)


def cell(result: list[str] | None) -> str:
    if result is None:
        return ""
    outcome, detail = result
    if outcome == "wrong":
        return "**wrong**"
    return f"{outcome} ({detail})" if detail and outcome in _WITH_DETAIL else outcome


def _in_order(record: Record) -> Record:
    return {engine: record[engine] for engine in load_matrix().engines if engine in record}


def _releases(record: Record) -> list[str]:
    return [f"{engine} {survey['version']}" for engine, survey in record.items()]
