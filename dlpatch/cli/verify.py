"""`dlpatch verify`: run each kernel of the vendor against the reference, on this device."""

from __future__ import annotations

import argparse
import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dlpatch.api import current_vendor
from dlpatch.base.modules import locate
from dlpatch.cli.vendor_options import add_vendor_arguments, child_environment
from dlpatch.errors import ConfigurationError, VendorError

if TYPE_CHECKING:
    from dlpatch.kernels.conformance.checker import Result

__all__ = ["add_parser"]

_DESCRIPTION = """\
Run each kernel of the vendor on this device, over unusual shapes and every dtype, against the reference on
the host. Errors are shares of the largest expected value.
Exit 0: all agree; 1: some do not; 2: could not run."""
_EPILOG = """\
examples:
  dlpatch verify --json > report.json        the record of a device: chip, versions, errors and timings
  dlpatch verify --vendor ascend --simulate --chip 310P --op paged_attention
  dlpatch verify --replay FILE               a call that DLPATCH_COMPARE saved in a real engine
"""
_FAILURES_SHOWN = 3


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "verify",
        help="run the vendor's kernels against the reference",
        description=_DESCRIPTION,
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add_vendor_arguments(parser)
    what = parser.add_mutually_exclusive_group()
    what.add_argument("--op", default="", metavar="OPS", help="only these ops, comma-separated")
    what.add_argument("--replay", type=Path, metavar="FILE", help="only this saved call")
    parser.add_argument("--json", action="store_true", help="print JSON, with timings")
    parser.set_defaults(handler=_verify)


def _verify(options: argparse.Namespace) -> int:
    environment = child_environment(options)
    vendor = current_vendor()
    if vendor is None:
        raise VendorError(
            "The device is left to the engine, so there are no kernels to verify. Give --vendor."
        )
    if locate("torch") is None:
        raise ConfigurationError("The verify command needs torch. Install it with `dlpatch install ENGINE`.")
    if options.simulate:
        # A simulator is set up by the variables that a process starts with.
        arguments = [f"--op={options.op}"] if options.replay is None else [f"--replay={options.replay}"]
        if options.json:
            arguments.append("--json")
        os.execve(sys.executable, [sys.executable, "-m", "dlpatch", "verify", *arguments], environment)

    with _libraries_print_to_stderr():
        vendor.check()
        from dlpatch.vendors.verification import Verification

        verification = Verification(vendor)
        results = (
            verification.replay(options.replay)
            if options.replay
            else verification.run(options.op, options.json)
        )
        record = verification.record(results)
    print(json.dumps(record, indent=2) if options.json else "\n".join(_lines(record, results)))
    return 0 if record["passed"] else 1


@contextmanager
def _libraries_print_to_stderr() -> Iterator[None]:
    """Sends standard output to standard error. Vendor libraries print banners that would break the JSON."""
    sys.stdout.flush()
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(stdout, 1)
        os.close(stdout)


def _lines(record: dict[str, Any], results: list[Result]) -> Iterator[str]:
    details = {**record["facts"], **record["versions"]}
    yield f"vendor {record['vendor']} on {record['device']} ({', '.join(map(' '.join, details.items()))})"
    yield from record["caveats"]
    yield f"\n{'op':20}{'dtype':10}{'on kernel':>10}{'worst error':>13}{'tolerance':>11}  result"
    for r in results:
        verdict = "FAILED" if r.failures else "ok" if r.kernel_cases else "ok (reference only)"
        cases = f"{r.kernel_cases}/{r.cases}"
        yield f"{r.op:20}{r.dtype:10}{cases:>10}{r.worst_error:>13.1e}{r.tolerance:>11.1e}  {verdict}"
    if fallbacks := dict.fromkeys(f"  {r.op}: {reason}" for r in results for reason in r.fallbacks):
        yield "\nran the reference on the device:"
        yield from fallbacks
    for r in results:
        if r.failures:
            yield f"\n{r.op} in {r.dtype} failed {len(r.failures)} of {r.cases} cases:"
            yield from (f"  {failure}" for failure in r.failures[:_FAILURES_SHOWN])
    yield "\npassed" if record["passed"] else "\nFAILED"
