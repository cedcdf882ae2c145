"""`dlpatch lock` records the seams of tested releases."""

from __future__ import annotations

import argparse
import sys
from typing import Any

from dlpatch.errors import DlpatchError

__all__ = ["add_parser", "add_source_arguments"]


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "lock",
        help="record the seams of releases that were tested",
        description="Record the seams of releases that you tested, in a file beside each pack. Releases that "
        "are locked already stay. Nothing is installed or run, and nothing is written unless every source "
        "can be locked. Example: dlpatch lock sglang==0.4.4 --pack acme.pack",
    )
    add_source_arguments(parser, "stands for all its supported releases, and the lock keeps no others")
    parser.set_defaults(handler=lock)


def add_source_arguments(parser: argparse.ArgumentParser, supported: str) -> None:
    """Adds the arguments that `lock` and `check` share. `supported` ends the help of `--supported`."""
    parser.add_argument(
        "sources",
        nargs="+",
        metavar="SOURCE",
        help="name==version, name (the newest release), a wheel file or a source folder",
    )
    parser.add_argument(
        "--pack",
        action="append",
        default=[],
        metavar="MODULE",
        help="only the pack that this module makes (default: every known pack for the engine)",
    )
    parser.add_argument("--supported", action="store_true", help=f"an engine's name {supported}")


def lock(arguments: argparse.Namespace) -> int:
    from dlpatch.cli.pack_option import find_packs
    from dlpatch.drift.lock import lock_releases
    from dlpatch.drift.source.sources import supported_releases

    try:
        sources = supported_releases(arguments.sources) if arguments.supported else arguments.sources
        for line in lock_releases(sources, find_packs(arguments.pack), from_scratch=arguments.supported):
            print(line)
    except (DlpatchError, OSError) as error:
        print(f"dlpatch: error: {error}", file=sys.stderr)
        return 2
    return 0
