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
    add_source_arguments(parser, "every known pack that is not installed or is named in DLPATCH_PACKS")
    parser.add_argument("--only", action="store_true", help="keep no other release in the lock")
    parser.set_defaults(handler=lock)


def add_source_arguments(parser: argparse.ArgumentParser, default_packs: str) -> None:
    """Adds the arguments that `lock` and `check` share."""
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
        help=f"only the pack that this module makes (default: {default_packs})",
    )
    parser.add_argument(
        "--supported", action="store_true", help="an engine's name stands for all its supported releases"
    )


def lock(arguments: argparse.Namespace) -> int:
    from dlpatch.cli.pack_option import find_packs, own_packs
    from dlpatch.drift.lock import lock_releases
    from dlpatch.drift.source.sources import supported_releases

    try:
        sources = supported_releases(arguments.sources) if arguments.supported else arguments.sources
        packs = find_packs(arguments.pack) if arguments.pack else own_packs()
        for line in lock_releases(sources, packs, only=arguments.only):
            print(line)
    except (DlpatchError, OSError) as error:
        print(f"dlpatch: error: {error}", file=sys.stderr)
        return 2
    return 0
