"""Speculative decoding. An engine joins with a module `ENGINE_tests/speculation/spelling.py`, which has:

- `METHODS`, those of "ngram", "eagle", "eagle3", "draft_model", "dflash" and "mtp" that the engine has;
- `HAS_TREES`, which says whether its drafts may branch;
- `speculating(options, drafting, drafter)`, which returns the options with speculation, offline and served;
- `counted(engine, requests)`, which returns what `engine.generate` does, and a `Counts` of that work.
"""

from dataclasses import replace
from importlib import import_module
from typing import NamedTuple

import pytest

from tests.engines.harness.checks import situations
from tests.engines.harness.models.drafters import mtp, separate


class Drafting(NamedTuple):
    method: str
    depth: int  # the most drafts that a step can accept
    branches: int = 1  # of each node
    is_misled: bool = False  # the drafter's first choice is never right

    def __str__(self):
        return self.method + "-tree" * (self.branches > 1) + "-misled" * self.is_misled


class Counts(NamedTuple):
    steps: int  # how often a request's drafts were verified
    accepted: list[int]  # how many drafts were accepted, at each depth


def spelling(target):
    return import_module(f"tests.engines.{target.engine}_tests.speculation.spelling")


def options_for(target, drafting, **changes):
    """Returns the options of a small engine that speculates, and the model as transformers reads it."""
    spelt = spelling(target)
    if drafting.method not in spelt.METHODS or (drafting.branches > 1 and not spelt.HAS_TREES):
        pytest.skip(f"{target.engine} has no {drafting}")
    family, drafter = "qwen3", None
    model = plain = separate.predictable()
    if drafting.method == "mtp":
        family, (model, plain) = "deepseek_v3", mtp.deepseek()
    elif drafting.method != "ngram":
        drafter = separate.eagle3(is_misled=True) if drafting.is_misled else separate.drafter(drafting.method)
    options = replace(situations.small_options(target, family, target.dtypes[0], **changes), model=model)
    options = spelt.speculating(options, drafting, drafter)
    # An engine may have a method only for another architecture.
    return options, plain if options.model == model else options.model


def started(target, drafting, start=None, **changes):
    """Returns the shared engine that speculates so. `start` is `target.offline` or `target.serve`."""
    options, plain = options_for(target, drafting, **changes)
    running = target.shared(start or target.offline, options)
    running.model = plain
    return running
