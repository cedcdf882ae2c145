"""`dlpatch matrix`: engine releases by vendors, and how each cell was verified."""

from __future__ import annotations

import argparse
from typing import Any


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "matrix",
        help="show the supported releases, and how each was verified",
        description="Show the supported engine releases by vendor, how each cell was verified, the torch "
        "versions that it was tried with, and the seams that keep other releases out.",
    )
    parser.add_argument("--json", action="store_true", help="print the cells as JSON")
    parser.set_defaults(handler=matrix)


def matrix(arguments: argparse.Namespace) -> int:
    import json

    from dlpatch.releases import table
    from dlpatch.releases.catalogue import load_matrix

    print(
        json.dumps(table.as_data(load_matrix()), indent=2) if arguments.json else table.as_text(load_matrix())
    )
    return 0
