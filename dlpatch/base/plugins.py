"""Finds and imports the modules that declare packs."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import os
import sys
from types import ModuleType

from dlpatch import env
from dlpatch.base.modules import import_root, locate
from dlpatch.errors import ConfigurationError, DlpatchError

__all__ = [
    "adapters",
    "entry_points",
    "import_pack",
    "is_installed",
    "is_namesake",
    "load_module",
    "requested_modules",
]


@functools.cache
def adapters() -> dict[str, str]:
    """Returns the module of each built-in adapter's pack, by engine."""
    folder = os.path.join(os.path.dirname(os.path.dirname(__file__)), "engines")
    return {
        engine: f"dlpatch.engines.{engine}.pack"
        for engine in sorted(os.listdir(folder))
        if os.path.isfile(os.path.join(folder, engine, "pack.py"))
    }


def is_namesake(engine: str) -> bool:
    """Tells whether the name of an adapter's engine leads to a bare folder or a script, and not a package.

    Python imports any folder on its path, such as a clone or a virtual environment called `vllm`.
    """
    spec = locate(engine) if engine in adapters() else None
    return spec is not None and spec.has_location != (spec.submodule_search_locations is not None)


def is_installed(engine: str) -> bool:
    """Tells whether the engine can be imported."""
    return locate(engine) is not None and not is_namesake(engine)


def entry_points(group: str) -> dict[str, str]:
    """Returns the `module:attribute` of each entry point in the group, by name."""
    # importlib.metadata takes longer to import than all of dlpatch, and most environments have no packs.
    if not any(_may_have_group(folder, f"[{group}]".encode()) for folder in sys.path):
        return {}
    import importlib.metadata

    found: dict[str, str] = {}
    for point in importlib.metadata.entry_points(group=group):
        value = point.module + (f":{point.attr}" if point.attr else "")
        name = point.name if found.get(point.name, value) == value else f"{point.name} ({value})"
        found[name] = value
    return found


def _may_have_group(folder: str, header: bytes) -> bool:
    try:
        names = os.listdir(folder or ".")
    except NotADirectoryError:
        return True
    except OSError:
        return False
    for name in names:
        if name.endswith((".dist-info", ".egg-info")):
            try:
                with open(os.path.join(folder, name, "entry_points.txt"), "rb", buffering=0) as file:
                    if header in file.read():
                        return True
            except OSError:
                continue
    return False


def requested_modules() -> dict[str, str]:
    """Returns the pack modules that entry points and DLPATCH_PACKS name, each with what names it."""
    modules = {
        value.partition(":")[0]: f"the dlpatch.packs entry point {name}"
        for name, value in entry_points("dlpatch.packs").items()
    }
    return modules | {_with_real_case(name): "DLPATCH_PACKS" for name in env.PACKS.items()}


def _with_real_case(name: str) -> str:
    """Returns the name in the letter case of the module that exists, since variables ignore case."""
    if not all(part.isidentifier() for part in name.split(".")) or locate(name) is not None:
        return name
    import pkgutil

    parent, _, child = name.rpartition(".")
    prefix = _with_real_case(parent) + "." if parent else ""
    path = (getattr(locate(prefix[:-1]), "submodule_search_locations", None) or []) if parent else None
    candidates = [child, child.lower(), *(module.name for module in pkgutil.iter_modules(path))]
    matches = (prefix + candidate for candidate in candidates if candidate.lower() == child.lower())
    return next((match for match in matches if locate(match) is not None), name)


def import_pack(name: str) -> ModuleType:
    """Imports the module of a pack. For an adapter, it also imports `compat`, `patches` and `fixes`."""
    module = importlib.import_module(name)
    if name in adapters().values():
        import pkgutil

        importlib.import_module(f"{module.__package__}.compat")
        for folder in ("patches", "fixes"):
            path = os.path.join(os.path.dirname(str(module.__file__)), folder)
            for found in pkgutil.walk_packages([path], f"{module.__package__}.{folder}."):
                importlib.import_module(found.name)
    return module


def load_module(name: str, requested_by: str, file: str | None = None) -> None:
    """Imports a pack's module, from `file` if that is known and exists. Raises `DlpatchError`."""
    try:
        if file is not None and name not in sys.modules and os.path.isfile(file):
            _import_from(name, file)
        import_pack(name)
    except DlpatchError:
        raise
    except Exception as error:
        where = f" from {file}" if file else ""
        raise ConfigurationError(
            f"Cannot load the pack module {name}{where}, which {requested_by} names: {error!r}. "
            "Install it or put its folder on PYTHONPATH, or stop naming it."
        ) from error


def _import_from(name: str, file: str) -> None:
    if getattr(locate(name), "origin", None) == file:
        return
    root = import_root(name, file)
    if root is not None:
        # The folder comes first during the import, so that no other module of that name is taken.
        # Afterwards it comes last, for the modules that the pack imports later.
        sys.path.insert(0, root)
        try:
            if getattr(locate(name), "origin", None) == file:
                importlib.import_module(name)
                return
        finally:
            sys.path.remove(root)
            if name in sys.modules and root not in sys.path:
                sys.path.append(root)
    spec = importlib.util.spec_from_file_location(name, file)
    if spec is None or spec.loader is None:
        return
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
