"""Chooses the releases that the tools of this folder look at."""

import argparse

from dlpatch.drift.source.sources import Source, open_source
from dlpatch.releases.catalogue import load_matrix

__all__ = ["add_engines_argument", "newest_sources"]


def add_engines_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("engines", nargs="*", metavar="ENGINE", help="the default is every engine")


def newest_sources(engines: list[str]) -> list[Source]:
    """Opens the newest supported release of each engine."""
    known = load_matrix().engines
    if unknown := [name for name in engines if name not in known]:
        raise SystemExit(f"There is no engine {unknown[0]!r}. Choose from {', '.join(known)}.")
    return [open_source(f"{name}=={known[name].newest}", [name]) for name in engines or known]
