"""`dlpatch matrix` shows the supported releases, how each was verified, and the support windows."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dlpatch.packs.pack import Pack

__all__ = ["add_parser", "built_in_packs"]


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "matrix",
        help="show the supported releases, and how each was verified",
        description="Show the supported engine releases by vendor, how each cell was verified, the torch "
        "versions that it was tried with, and the seams that keep other releases out. Then show each "
        "engine's support window, and the patches that would go when an old release leaves it.",
    )
    parser.add_argument("--json", action="store_true", help="print the cells and the windows as JSON")
    parser.set_defaults(handler=matrix)


def matrix(arguments: argparse.Namespace) -> int:
    import json

    from dlpatch.drift import retirement
    from dlpatch.releases import table
    from dlpatch.releases.catalogue import load_matrix

    supported, packs = load_matrix(), built_in_packs()
    if arguments.json:
        data = table.as_data(supported) | {"windows": retirement.as_data(supported, packs)}
        print(json.dumps(data, indent=2))
    else:
        print(table.as_text(supported), retirement.as_text(supported, packs), sep="\n\n")
    return 0


def built_in_packs() -> list[Pack]:
    """Loads the packs of dlpatch's adapters and of its vendors' workarounds. It loads nobody else's."""
    from dlpatch.base import plugins
    from dlpatch.packs import registry
    from dlpatch.vendors import registry as vendors

    modules = list(plugins.adapters().values())
    for name in vendors.BUILT_IN:
        modules += vendors.load(name).workarounds.values()
    for module in modules:
        plugins.load_module(module, "dlpatch")
    return [pack for pack in registry.packs() if pack.module in modules]
