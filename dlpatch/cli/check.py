"""`dlpatch check` compares releases with the lock."""

from __future__ import annotations

import argparse
import contextlib
import sys
from typing import Any

from dlpatch.cli.lock import add_source_arguments
from dlpatch.errors import DlpatchError

__all__ = ["add_parser"]


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "check",
        help="compare releases with the lock, without installing them",
        description="Compare the seams of releases with the lock, without installing or running them. "
        "Exits with 0 if clean, 1 on drift, and 2 if something could not be checked. "
        "Example: dlpatch check vllm",
    )
    add_source_arguments(parser, "stands for all its supported releases")
    formats = parser.add_mutually_exclusive_group()
    formats.add_argument("--json", action="store_true", help="print every seam's verdict as JSON")
    formats.add_argument("--github", action="store_true", help="also print annotations for GitHub Actions")
    parser.set_defaults(handler=check)


def check(arguments: argparse.Namespace) -> int:
    import json

    from dlpatch.cli.pack_option import find_packs
    from dlpatch.drift import render
    from dlpatch.drift.check import Check, check_releases
    from dlpatch.drift.source.sources import supported_releases

    try:
        sources = supported_releases(arguments.sources) if arguments.supported else arguments.sources
        with contextlib.redirect_stdout(sys.stderr):  # a pack that prints must not spoil the JSON
            packs = find_packs(arguments.pack)
        result = check_releases(sources, packs)
    except DlpatchError as error:
        result = Check(errors=[str(error)])
    if arguments.json:
        print(json.dumps(render.as_data(result), indent=2))
    elif result.comparisons:
        print(render.as_text(result))
    if arguments.github and (annotations := render.as_annotations(result)):
        print(annotations)
    sys.stdout.flush()
    for message in result.errors:
        print(f"dlpatch: error: {message}", file=sys.stderr)
    return result.exit_code
