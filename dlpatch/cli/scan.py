"""`dlpatch scan` tells what an upgrade of an engine breaks in a plugin."""

from __future__ import annotations

import argparse
import os
from pathlib import Path
from typing import Any

from dlpatch.cli.check import add_format_arguments, report
from dlpatch.errors import DlpatchError

__all__ = ["add_parser"]


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "scan",
        help="tell what an upgrade breaks in any plugin",
        description="Read a plugin's source, and report what the step from one release of its engine to "
        "another breaks. It needs no pack or lock, and nothing is installed or imported. Exits with 0 if "
        "nothing breaks, 1 if something does, and 2 if something could not be scanned. Example: dlpatch scan "
        "my_plugin vllm==0.34.0 vllm",
    )
    parser.add_argument("folder", metavar="FOLDER", help="the plugin's source")
    parser.add_argument(
        "old", metavar="OLD", help="the release that it works with: name==version, a wheel or a folder"
    )
    parser.add_argument("new", metavar="NEW", help="the release to go to; a name alone is the newest")
    add_format_arguments(parser)
    parser.set_defaults(handler=_scan)


def _scan(arguments: argparse.Namespace) -> int:
    from dlpatch.drift.scan import render
    from dlpatch.drift.scan.scan import Scan, scan
    from dlpatch.drift.source.sources import open_pair

    try:
        old, new = open_pair(arguments.old, arguments.new)
        result = scan(Path(os.path.expanduser(arguments.folder)), old, new, whole_diffs=arguments.diff)
    except (DlpatchError, OSError) as error:
        result = Scan(errors=[str(error)])
    return report(arguments, render, result, has_text=bool(result.files))
