"""`dlpatch status` shows what a bug report needs."""

from __future__ import annotations

import argparse
import json
import os
from typing import Any

from dlpatch import env
from dlpatch.api import status
from dlpatch.vendors import registry as vendors

__all__ = ["add_parser"]

_DESCRIPTION = """\
Show the vendor, the versions, which layer drives the device, each patch with its state and why, and the
kernels that fell back to the reference in the last run. No engine is imported, so a patch that will
apply is `pending`. The exit code is 1 if something would keep an engine from starting."""


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "status", help="show the vendor, versions, patches and kernel fallbacks", description=_DESCRIPTION
    )
    parser.add_argument("--vendor", metavar="V", help="report for this vendor, not the named or detected one")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.set_defaults(handler=_status)


def _status(options: argparse.Namespace) -> int:
    if options.vendor:
        os.environ[env.VENDOR.name] = options.vendor
    if env.VENDOR.value():
        # A typo gets one line, not a report.
        vendors.choose()
    report = status()
    print(json.dumps(report.to_dict(), indent=2) if options.json else report)
    return 1 if report.errors else 0
