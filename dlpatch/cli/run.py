"""`dlpatch run` runs any command patched."""

from __future__ import annotations

import argparse
import os
import shutil
import signal
import sys
from typing import Any

from dlpatch.api import installed_engine
from dlpatch.base import plugins
from dlpatch.cli.vendor_options import add_vendor_arguments, child_environment
from dlpatch.errors import ConfigurationError
from dlpatch.runtime.activation import runtime

__all__ = ["add_parser"]

_DESCRIPTION = """\
Run a command so that every Python process under it patches the engines that it imports.
dlpatch replaces itself with the command, so signals and the exit code are the command's own."""
_EPILOG = """\
examples:
  dlpatch run -- lmdeploy serve api_server MODEL
  dlpatch run --vendor cpu -- python -m sglang.launch_server --model-path MODEL
  dlpatch run --vendor V --simulate -- vllm serve MODEL
"""


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "run",
        help="run any command patched",
        usage="dlpatch run [--vendor V] [--simulate [--chip CHIP] [--cann V]] -- COMMAND...",
        description=_DESCRIPTION,
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add_vendor_arguments(parser)
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="COMMAND", help="and its arguments")
    parser.set_defaults(handler=_run)


def _run(options: argparse.Namespace) -> int:
    command = options.command[1:] if options.command[:1] == ["--"] else options.command
    if not command:
        raise ConfigurationError("There is nothing to run. Try `dlpatch run -- vllm serve MODEL`.")
    environment = child_environment(options)
    # An environment need not be activated for its own programs to be found.
    beside_python = os.path.dirname(sys.executable)
    program = shutil.which(command[0]) or shutil.which(command[0], path=beside_python)
    if program is None and not os.path.exists(command[0]):
        hint = f". `dlpatch install {command[0]}` installs it." if command[0] in plugins.adapters() else ""
        print(f"dlpatch: error: command not found: {command[0]}{hint}", file=sys.stderr)
        return 127
    if program is not None and os.path.dirname(program) == beside_python and not options.simulate:
        _check_engine(command)
    sys.stdout.flush()
    # Python ignores these two, and an ignored signal stays ignored in the command.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execve(program or command[0], [program or command[0], *command[1:]], environment)
    except OSError as error:
        print(f"dlpatch: error: Cannot run {command[0]}: {error.strerror}.", file=sys.stderr)
        return 126


def _check_engine(command: list[str]) -> None:
    """If the command is an engine, checks its patches now. A failure is then one line, not a traceback."""
    is_module = os.path.basename(command[0]).startswith("python") and command[1:2] == ["-m"]
    engine = "".join(command[2:3]).partition(".")[0] if is_module else os.path.basename(command[0])
    if engine in plugins.adapters():
        runtime.select(installed_engine(engine))
