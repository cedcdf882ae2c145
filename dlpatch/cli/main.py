"""Parses the `dlpatch` command line, and runs the command that it names."""

from __future__ import annotations

import argparse
import importlib
import os
import sys
import textwrap
from collections.abc import Sequence
from typing import Any, NoReturn

from dlpatch import env
from dlpatch.errors import DlpatchError

__all__ = ["main"]

COMMANDS = ("run", "install", "status", "matrix", "lock", "check", "scan", "verify", "new-vendor")

_DESCRIPTION = "Run unmodified releases of lmdeploy, vLLM and SGLang on hardware that they do not serve."
_EPILOG = """\
to begin:
  dlpatch install vllm
  dlpatch run -- vllm serve MODEL

variables:
"""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"dlpatch: error: {message} (see `{self.prog} --help`)\n")


class _ShowVersion(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> NoReturn:
        from dlpatch.base.versions import installed_version

        print("dlpatch", installed_version("dlpatch"))
        parser.exit()


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs a command and returns its exit code. A `DlpatchError` becomes one message and the code 2."""
    parser = _parser()
    options = parser.parse_args(arguments)
    if options.subcommand is None:
        parser.print_help(sys.stderr)
        return 2
    # As under `python -m dlpatch`, a pack in the working directory can be named.
    if env.PACKS.items() or getattr(options, "pack", None):
        sys.path.append(os.getcwd())
    try:
        env.configure_logging()
        code = int(options.handler(options))
        sys.stdout.flush()
    except DlpatchError as error:
        print(f"dlpatch: error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # The reader, such as `head`, has gone; Python must not try to flush to it again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return code


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="dlpatch",
        description=_DESCRIPTION,
        epilog=_EPILOG + _variables_help(),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action=_ShowVersion, nargs=0, help="show dlpatch's version and exit")
    subparsers = parser.add_subparsers(dest="subcommand", title="commands", metavar="COMMAND")
    for command in COMMANDS:
        importlib.import_module(f"dlpatch.cli.{command.replace('-', '_')}").add_parser(subparsers)
    return parser


def _variables_help() -> str:
    column = max(len(variable.name) for variable in env.VARIABLES) + 4
    return "\n".join(
        textwrap.fill(
            variable.help,
            width=100,
            initial_indent=f"  {variable.name}".ljust(column),
            subsequent_indent=" " * column,
        )
        for variable in env.VARIABLES
    )
