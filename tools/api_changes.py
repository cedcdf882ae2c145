"""Lists the changes since a git revision that break a documented Python name, and then exits with 1.

`griffe check` would judge every name without an underscore, and most of those are internal.
"""

import argparse
import re
import subprocess
import sys
from pathlib import Path

import griffe

__all__ = ["breaking_changes"]

#: The modules that the docs tell users to import from.
MODULES = (
    "dlpatch",
    "dlpatch.errors",
    "dlpatch.kernels.contracts",
    "dlpatch.kernels.graph",
    "dlpatch.kernels.limits",
    "dlpatch.kernels.op",
    "dlpatch.vendors.ascend.simulator.counts",
    "dlpatch.vendors.device",
    "dlpatch.vendors.interface",
    "dlpatch.vendors.traits",
)
# The docs promise no constant's value and no base class. Inherited members are still compared.
_HARMLESS = (griffe.BreakageKind.ATTRIBUTE_CHANGED_VALUE, griffe.BreakageKind.CLASS_REMOVED_BASE)
_COLOUR = re.compile(r"\x1b\[\d+m")


def breaking_changes(revision: str, checkout: Path) -> list[str]:
    """Describes each break of a name that these modules export and that the revision's docs show as code."""
    search = ["git", "grep", "-h", "", revision, "--", "README.md", "docs/*.md"]
    docs = subprocess.check_output(search, cwd=checkout, encoding="utf-8")
    documented = set(re.findall(r"\w+", " ".join(re.findall(r"```.*?```|`[^`]+`", docs, re.DOTALL))))
    old = _exports(griffe.load_git("dlpatch", ref=revision, repo=checkout, resolve_aliases=True), documented)
    new = _exports(griffe.load("dlpatch", search_paths=[checkout], try_relative_path=False), documented)
    return [
        f"{change.obj.path}: {_COLOUR.sub('', change.explain()).split(': ', 2)[-1]}"
        for change in griffe.find_breaking_changes(old, new)
        if change.obj.name in documented | {"__init__", "__call__"} and change.kind not in _HARMLESS
    ]


def _exports(package: griffe.Object | griffe.Alias, documented: set[str]) -> griffe.Module:
    """Returns a module that holds only the documented exports, so that griffe looks at nothing else."""
    exports = griffe.Module("api")
    for path in MODULES:
        try:
            module = package.modules_collection[path]
        except KeyError:
            continue
        for name, member in module.members.items():
            if name in documented and member.is_public and not member.is_module:
                alias = griffe.Alias(f"{path}.{name}", member, parent=exports)
                alias.public = True
                exports.members[alias.name] = alias
    return exports


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.api_changes", description=__doc__)
    parser.add_argument("revision", nargs="?", default="main")
    changes = breaking_changes(parser.parse_args().revision, Path(__file__).parents[1])
    print("\n".join(changes) or "No documented name has changed in a way that breaks its users.")
    return 1 if changes else 0


if __name__ == "__main__":
    sys.exit(main())
