"""Reads what `probe` wrote in an engine's processes."""

import json
from collections import Counter
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

MIXED_BATCH = "this kernel refuses a batch in which a prefill that reads the cache is not alone"


class Part(NamedTuple):
    """One sequence's part of a step."""

    cached: int
    new: int


class Observations:
    def __init__(self, folder: Path, vendor: str):
        self.folder = folder
        self.vendor = vendor

    def ranks(self) -> list[int]:
        """Returns the ids of the processes that have run a step."""
        return sorted(int(path.stem) for path in self.folder.glob("*.steps"))

    def read(self, kind, process="*") -> list:
        texts = [path.read_text() for path in sorted(self.folder.glob(f"{process}.{kind}"))]
        # What follows the last newline is still being written.
        return [json.loads(line) for text in texts for line in text.split("\n")[:-1]]

    def steps(self) -> list[list[Part]]:
        """Returns the steps of one rank."""
        steps = [step for rank in self.ranks()[:1] for step in self.read("steps", rank)]
        return [[Part(*part) for part in step] for step in steps]

    @contextmanager
    def watch(self):
        """Gives a list that, after the block, holds the steps that ran in it."""
        before, steps = len(self.steps()), []
        yield steps
        steps.extend(self.steps()[before:])

    def ops(self) -> set[str]:
        return {op["name"] for op in self.read("ops")}

    def dtype(self) -> str:
        """Returns the dtype that the model really runs in."""
        (dtype,) = {op["dtype"] for op in self.read("ops") if op["name"].endswith(("attention", "_scan"))}
        return dtype

    def fallbacks(self) -> dict[str, str]:
        return dict(self.read("fallbacks"))

    def device_counts(self):
        """Returns what the vendor's simulator counted."""
        counts = import_module(f"dlpatch.vendors.{self.vendor}.simulator.counts")
        return counts.read_counts(self.folder / "counts")

    def has_reduced(self) -> bool:
        """Says whether the simulator has run an all-reduce."""
        return any("allreduce" in name.lower() for name in self.device_counts())

    def waits(self) -> list[Counter]:
        """Returns, for each of `steps`, where and how often the host has waited since the step before."""
        return [Counter(places) for rank in self.ranks()[:1] for places in self.read("waits", rank)]


def prefills(steps) -> list[Part]:
    return [part for step in steps for part in step if part.new > 1]


def mixed(steps) -> list[list[Part]]:
    """Returns the steps in which a prefill that reads the cache is batched with another sequence."""
    return [step for step in steps if len(step) > 1 and any(part.cached for part in prefills([step]))]
