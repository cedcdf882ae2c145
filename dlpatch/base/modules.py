"""Answers questions about modules without importing them."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from importlib.machinery import FileFinder, ModuleSpec, PathFinder
from typing import Any

__all__ = [
    "MAIN_MODULES",
    "import_root",
    "is_importable_by_children",
    "is_importing",
    "loaded_spec",
    "locate",
    "within",
]

#: The names of the main script, in a process and in a child that `multiprocessing` spawned.
MAIN_MODULES = ("__main__", "__mp_main__")


def within(module: str, package: str) -> bool:
    """Tells whether the module is the package or lies inside it."""
    return module == package or module.startswith(package + ".")


def loaded_spec(name: str) -> ModuleSpec | None:
    """Returns the spec of an imported module, without making a lazy module load."""
    try:
        spec = object.__getattribute__(sys.modules.get(name), "__spec__")
    except AttributeError:
        return None
    return spec if isinstance(spec, ModuleSpec) else None


def is_importing(name: str) -> bool:
    """Tells whether the module's first execution has begun and not ended."""
    return bool(getattr(loaded_spec(name), "_initializing", False))


def is_importable_by_children(name: str) -> bool:
    """Tells whether another process could import this module, which is imported here."""
    return name not in MAIN_MODULES and getattr(sys.modules.get(name), "__file__", None) is not None


def locate(name: str) -> ModuleSpec | None:
    """Finds a module. Unlike `importlib.util.find_spec`, it imports no parent package."""
    if name in sys.modules:
        module = sys.modules[name]
        return None if module is None else loaded_spec(name) or ModuleSpec(name, None)
    parent = name.rpartition(".")[0]
    if not parent:
        return _find(name, None)
    if parent in sys.modules:
        path = getattr(sys.modules[parent], "__path__", None)
    else:
        path = getattr(locate(parent), "submodule_search_locations", None)
    return None if path is None else _find(name, list(path))


def _find(name: str, path: Sequence[str] | None) -> ModuleSpec | None:
    # Other tools' finders may import the parent to answer, so the folders are searched first.
    is_unloaded = path is not None and name.rpartition(".")[0] not in sys.modules
    finders: list[Any] = [PathFinder, *sys.meta_path] if is_unloaded else list(sys.meta_path)
    for finder in finders:
        if getattr(finder, "belongs_to_dlpatch", False) or not hasattr(finder, "find_spec"):
            continue
        try:
            spec: ModuleSpec | None = finder.find_spec(name, path)
        except KeyError:
            if finder is not PathFinder:
                raise
            # PathFinder looks a namespace package's parent up in sys.modules, where it is not yet.
            spec = _namespace(name, path or ())
        if spec is not None:
            return spec
    return None


def _namespace(name: str, path: Sequence[str]) -> ModuleSpec:
    spec = ModuleSpec(name, None, is_package=True)
    portions = (FileFinder(entry).find_spec(name) for entry in path)
    spec.submodule_search_locations = [
        folder for portion in portions if portion for folder in portion.submodule_search_locations or ()
    ]
    return spec


def import_root(module: str, file: str | None) -> str | None:
    """Returns the entry of `sys.path` under which the module would be found at this file."""
    if file is None:
        return None
    root = os.path.abspath(file)
    is_package = os.path.basename(root).startswith("__init__.")
    for _ in range(module.count(".") + 1 + is_package):
        root = os.path.dirname(root)
    return root
