"""`dlpatch install` installs an engine's official wheel, with only what this vendor needs."""

from __future__ import annotations

import argparse
import sys
from typing import TYPE_CHECKING, Any

from dlpatch import env
from dlpatch.errors import ConfigurationError

if TYPE_CHECKING:
    from dlpatch.vendors.interface import Vendor

__all__ = ["add_parser"]


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "install",
        help="install an engine with only the dependencies that this vendor needs",
        description="Install an engine's official wheel into the current environment, without the CUDA "
        "packages that its metadata asks for. Uses pip or uv with your index settings, and keeps a torch "
        "that is already there. Example: dlpatch install vllm==0.35.0 --vendor cpu",
    )
    parser.add_argument(
        "engine", metavar="ENGINE[==VERSION]", help="default version: the newest that `dlpatch matrix` lists"
    )
    parser.add_argument("--vendor", metavar="V", help="default: DLPATCH_VENDOR, else the detected one")
    parser.add_argument("--torch", metavar="VERSION", help="install this torch, even in place of another")
    parser.add_argument("--dry-run", action="store_true", help="print the requirements and install nothing")
    parser.set_defaults(handler=install)


def install(arguments: argparse.Namespace) -> int:
    from dlpatch.index.client import Index
    from dlpatch.index.settings import read_settings
    from dlpatch.install import installer, plan

    engine, version = plan.choose_release(arguments.engine, env.force())
    vendor = _vendor(arguments.vendor, engine.name)
    index = Index(read_settings())
    chosen = plan.make_plan(engine, version, vendor, arguments.torch, index, installer.installed_versions())
    if arguments.dry_run:
        print(chosen.text())
        return 0
    for kept in chosen.kept:
        _report(f"Keeping {kept}")
    installer.install(chosen, index, _report)
    _report(
        f"Installed {engine.name} {version} for {vendor.name}. `dlpatch status` shows what will be patched."
    )
    return 0


def _vendor(named: str | None, engine: str) -> Vendor:
    from dlpatch.vendors import registry

    choice = registry.choose(named)
    if choice.vendor is None:
        raise ConfigurationError(
            f"The vendor is none ({choice.why}). Install {engine} as usual with pip, or name a vendor with "
            f"--vendor: {', '.join(registry.names())}."
        )
    return choice.vendor


def _report(line: str) -> None:
    print(line, file=sys.stderr, flush=True)
