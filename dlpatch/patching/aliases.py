"""Finds the module-level names under which an engine's modules hold an object."""

from __future__ import annotations

import sys
from collections import defaultdict
from typing import Any

from dlpatch.patching.attributes import module_names, own_value

__all__ = ["Aliases", "has_one_name"]


class Aliases:
    """Indexes the names in the engines' modules when it is first asked. It serves one round of patching."""

    def __init__(self) -> None:
        self._names: dict[int, dict[tuple[str, str], None]] = defaultdict(dict)
        self._indexed: set[str] = set()
        self._module_counts: dict[tuple[str, ...], int] = {}

    def find(self, wanted: Any, packages: tuple[str, ...]) -> list[tuple[str, str]]:
        """Returns each module and name that holds the object, in at least these packages."""
        # A `build` function may import more modules.
        if self._module_counts.get(packages) != len(sys.modules):
            self._module_counts[packages] = len(sys.modules)
            for module in [
                name for name in list(sys.modules) if name.startswith(packages) and name not in self._indexed
            ]:
                self._indexed.add(module)
                for name, value in module_names(module):
                    self.add(module, name, value)
        names = self._names.get(id(wanted), ())
        return [
            (module, name)
            for module, name in names
            if module in sys.modules and own_value(sys.modules[module], name) is wanted
        ]

    def add(self, module: str, name: str, value: Any) -> None:
        self._names[id(value)][module, name] = None


def has_one_name(module: str, name: str) -> bool:
    """Tells that nothing but this name refers to an object, which spares a search of every module.

    That is usual for a function whose module has just run.
    """
    # One reference is the module's, and one is the argument's.
    return sys.getrefcount(object.__getattribute__(sys.modules[module], "__dict__").get(name)) == 2
