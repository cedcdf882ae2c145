"""Finds the packs that `--pack` names, for `lock` and `check`."""

import contextlib
import os
import sys
from pathlib import Path

from dlpatch import env
from dlpatch.base import plugins
from dlpatch.base.modules import within
from dlpatch.errors import ConfigurationError, DlpatchError
from dlpatch.packs import registry
from dlpatch.packs.pack import Pack
from dlpatch.runtime.loading import load_all

__all__ = ["find_packs", "other_packs", "own_packs"]

_ADVICE = "Give --pack the module that makes the Pack, such as acme.pack."


def find_packs(modules: list[str]) -> list[Pack]:
    """Returns the packs that these modules declare, or else every known pack. Raises ConfigurationError."""
    if not modules:
        return load_all()
    return list(dict.fromkeys(pack for module in modules for pack in _declared_by(module.strip())))


def other_packs(packs: list[Pack]) -> list[Pack]:
    """Returns the known packs that are not among these. One that cannot be loaded is no error here."""
    with contextlib.suppress(DlpatchError):
        load_all()
    return [pack for pack in registry.packs() if pack not in packs]


def own_packs() -> list[Pack]:
    """Returns the packs whose locks `lock` may write without `--pack`. Raises ConfigurationError."""
    named = [name.lower() for name in env.PACKS.items()]

    def is_own(pack: Pack) -> bool:
        is_installed = not {"site-packages", "dist-packages"}.isdisjoint(Path(pack.file or "").parts)
        is_named = any(within(pack.module.lower(), name) for name in named)
        return is_named or not (is_installed or registry.is_built_in(pack.module))

    if packs := list(filter(is_own, load_all())):
        return packs
    raise ConfigurationError(
        f"The lock of an installed pack is written only when that pack is named. {_ADVICE}"
    )


def _declared_by(module: str) -> list[Pack]:
    if module == "dlpatch":
        return [pack for pack in load_all() if registry.is_built_in(pack.module)]
    if module.endswith(".py") or os.sep in module:
        module = _module_at(Path(module).absolute())
    try:
        namespace = vars(plugins.import_pack(module))
    except DlpatchError:
        raise
    except Exception as error:
        missing = error.name if isinstance(error, ModuleNotFoundError) else None
        advice = _ADVICE
        if missing and not within(module, missing):
            advice = "A pack must load without its engine and torch, so import them inside its patches."
        raise ConfigurationError(
            f"Cannot import {module} ({type(error).__name__}: {error}). {advice}"
        ) from error
    exposed = [value for value in namespace.values() if isinstance(value, Pack)]
    packs = [pack for pack in registry.packs() if pack.module == module] or exposed
    packs = packs or [pack for pack in registry.packs() if within(pack.module, module)]
    if not packs:
        raise ConfigurationError(f"The module {module} makes no Pack. {_ADVICE}")
    return packs


def _module_at(path: Path) -> str:
    """Returns the name of the module in a file, and makes it importable."""
    if not path.exists():
        raise ConfigurationError(f"{path} does not exist. {_ADVICE}")
    parts = [] if path.stem == "__init__" else [path.stem]
    root = path.parent
    while (root / "__init__.py").exists():
        parts, root = [root.name, *parts], root.parent
    sys.path.insert(0, str(root))
    return ".".join(parts)
