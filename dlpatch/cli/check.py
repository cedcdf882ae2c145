"""`dlpatch check` compares releases with the lock."""

from __future__ import annotations

import argparse
import contextlib
import sys
from types import ModuleType
from typing import TYPE_CHECKING, Any

from dlpatch.cli.lock import add_source_arguments
from dlpatch.errors import DlpatchError

if TYPE_CHECKING:
    from dlpatch.drift.check import Check
    from dlpatch.drift.scan.scan import Scan

__all__ = ["add_format_arguments", "add_parser", "report"]


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "check",
        help="compare releases with the lock, without installing them",
        description="Compare the seams of releases with the lock, without installing or running them. "
        "Exits with 0 if clean, 1 on drift, and 2 if something could not be checked. "
        "Example: dlpatch check vllm",
    )
    add_source_arguments(parser, "every known pack for the engine")
    add_format_arguments(parser)
    parser.set_defaults(handler=check)


def add_format_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the arguments that `check` and `scan` share."""
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--github", action="store_true", help="also print annotations for GitHub Actions")
    parser.add_argument("--diff", action="store_true", help="show the whole diff of each changed body")


def check(arguments: argparse.Namespace) -> int:
    from dlpatch.cli.pack_option import find_packs, other_packs
    from dlpatch.drift import render
    from dlpatch.drift.check import Check, check_releases
    from dlpatch.drift.source.sources import supported_releases

    try:
        sources = supported_releases(arguments.sources) if arguments.supported else arguments.sources
        with contextlib.redirect_stdout(sys.stderr):  # a pack that prints must not spoil the JSON
            packs = find_packs(arguments.pack)
            others = other_packs(packs)
        result = check_releases(sources, packs, others, whole_diffs=arguments.diff)
    except DlpatchError as error:
        result = Check(errors=[str(error)])
    return report(arguments, render, result, has_text=bool(result.comparisons))


def report(arguments: argparse.Namespace, render: ModuleType, result: Check | Scan, has_text: bool) -> int:
    """Prints a result in the formats that the arguments ask for, and returns the exit code."""
    import json

    if arguments.json:
        print(json.dumps(render.as_data(result), indent=2))
    elif has_text:
        print(render.as_text(result))
    if arguments.github and (annotations := render.as_annotations(result)):
        print(annotations, file=sys.stderr if arguments.json else sys.stdout)
    sys.stdout.flush()
    for message in result.errors:
        print(f"dlpatch: error: {message}", file=sys.stderr)
    return result.exit_code
