"""`dlpatch verify`: check the vendor's kernels against the reference, or a model against transformers."""

from __future__ import annotations

import argparse
import json
import os
import signal
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dlpatch.api import current_vendor, installed_engine
from dlpatch.base import plugins
from dlpatch.base.modules import locate
from dlpatch.cli.vendor_options import add_vendor_arguments, child_environment
from dlpatch.errors import ConfigurationError, DlpatchError, VendorError, suggestion

if TYPE_CHECKING:
    from dlpatch.kernels.conformance.checker import Result
    from dlpatch.vendors.interface import Vendor

__all__ = ["add_parser"]

_USAGE = """\
dlpatch verify [--vendor V] [--simulate [--chip CHIP] [--cann V]] [--json] [--op OPS | --replay FILE]
       dlpatch verify [--vendor V] [--simulate ...] [--json] --engine E --model M [--layers N]
                      [-- ENGINE_OPTIONS...]"""
_DESCRIPTION = """\
Run each kernel of the vendor on this device, over unusual shapes and every dtype, against the reference on
the host. Errors are shares of the largest expected value.

With --engine and --model, run that model in that engine on this device, against transformers on the host.
Options after -- go to the engine, spelt as for its server.

Exit 0: right; 1: wrong; 2: could not run."""
_EPILOG = """\
examples:
  dlpatch verify --engine vllm --model Qwen/Qwen3-8B
  dlpatch verify --engine sglang --model /models/large --layers 4 -- --dtype float16 --tp-size 2
  dlpatch verify --json > report.json        the record of a device: chip, versions, errors and timings
  dlpatch verify --vendor V --simulate --op paged_attention
  dlpatch verify --replay FILE               a call that DLPATCH_COMPARE saved in a real engine
"""
_FAILURES_SHOWN = 3


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "verify",
        help="check the vendor's kernels, or a model in an engine",
        usage=_USAGE,
        description=_DESCRIPTION,
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add_vendor_arguments(parser)
    what = parser.add_mutually_exclusive_group()
    what.add_argument("--op", default="", metavar="OPS", help="only these ops, comma-separated")
    what.add_argument("--replay", type=Path, metavar="FILE", help="only this saved call")
    what.add_argument("--model", metavar="M", help="a checkpoint's folder, or a name on the Hugging Face hub")
    parser.add_argument("--engine", metavar="E", help="the engine that runs the model")
    parser.add_argument("--layers", type=int, metavar="N", help="cut the model to its first N layers")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("engine_options", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    parser.set_defaults(handler=_verify)


def _verify(options: argparse.Namespace) -> int:
    _check_model_options(options)
    environment = child_environment(options)
    vendor = current_vendor()
    if vendor is None:
        raise VendorError(
            "The device is left to the engine, so there are no kernels to verify. Give --vendor."
        )
    if options.model is not None:
        return _verify_model(options, vendor, environment)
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


def _check_model_options(options: argparse.Namespace) -> None:
    if options.engine_options[:1] not in ([], ["--"]):
        raise ConfigurationError(
            f"verify does not take {options.engine_options[0]}. Name the model with --model, and put the "
            "engine's options after --."
        )
    asks_for_model = options.engine_options or (options.engine, options.model, options.layers) != (None,) * 3
    if asks_for_model and not (options.engine and options.model):
        raise ConfigurationError("To verify a model, give both --engine and --model.")
    engines = plugins.adapters()
    if asks_for_model and options.engine.strip().lower() not in engines:
        raise ConfigurationError(
            f"verify cannot run the engine {options.engine!r}{suggestion(options.engine, engines)}. "
            f"Choose from {', '.join(engines)}."
        )


def _verify_model(options: argparse.Namespace, vendor: Vendor, environment: dict[str, str]) -> int:
    engine = installed_engine(options.engine)
    # The engine has a session of its own, and a cut model takes room. Both must go with this process.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    try:
        from dlpatch.verify import report
        from dlpatch.verify.verification import Question, verify_model

        with _libraries_print_to_stderr():
            question = Question(
                engine, options.model, options.layers, options.engine_options[1:], vendor, environment
            )
            record = verify_model(question)
    except DlpatchError:
        raise
    except Exception as error:
        # Python's own exit code is 1, which would say that the model is wrong.
        if not isinstance(error, OSError):
            traceback.print_exc()
        raise DlpatchError(f"verify could not finish: {type(error).__name__}: {error}") from error
    print(report.as_json(record) if options.json else report.as_text(record))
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
    yield f"kernels: {record['tiers']}"
    yield from record["caveats"]
    width = max((len(r.op) for r in results), default=0) + 2
    yield f"\n{'op':{width}}{'dtype':10}{'on kernel':>10}{'worst error':>13}{'tolerance':>11}  result"
    for r in results:
        verdict = "FAILED" if r.failures else "ok" if r.kernel_cases else "ok (reference only)"
        if r.triton_cases:
            verdict += " (Triton)" if r.triton_cases == r.kernel_cases else f" ({r.triton_cases} on Triton)"
        cases = f"{r.kernel_cases}/{r.cases}"
        yield f"{r.op:{width}}{r.dtype:10}{cases:>10}{r.worst_error:>13.1e}{r.tolerance:>11.1e}  {verdict}"
    if fallbacks := dict.fromkeys(f"  {r.op}: {reason}" for r in results for reason in r.fallbacks):
        yield "\nran the reference on the device:"
        yield from fallbacks
    for r in results:
        if r.failures:
            yield f"\n{r.op} in {r.dtype} failed {len(r.failures)} of {r.cases} cases:"
            yield from (f"  {failure}" for failure in r.failures[:_FAILURES_SHOWN])
    yield "\npassed" if record["passed"] else "\nFAILED"
