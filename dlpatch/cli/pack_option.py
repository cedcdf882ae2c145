"""The packs that `lock` and `check` work on."""

import os
import sys
from pathlib import Path

from dlpatch.base import plugins
from dlpatch.base.modules import within
from dlpatch.errors import ConfigurationError, DlpatchError
from dlpatch.packs import registry
from dlpatch.packs.pack import Pack


def find_packs(modules: list[str]) -> list[Pack]:
    """Those that these modules declare; with none, every known pack. Raises ConfigurationError."""
    if not modules:
        return registry.load_all()
    return list(dict.fromkeys(pack for module in modules for pack in _declared_by(module.strip())))


def _declared_by(module: str) -> list[Pack]:
    if module.endswith(".py") or os.sep in module:
        module = _module_at(Path(module).absolute())
    try:
        namespace = vars(plugins.import_pack(module))
    except DlpatchError:
        raise
    except Exception as error:
        lacking = error.name if isinstance(error, ModuleNotFoundError) else None
        advice = "--pack takes the module that makes the Pack, such as acme.pack"
        if lacking and not within(module, lacking):
            advice = "a pack must load without its engine and torch, so import them inside its patches"
        raise ConfigurationError(
            f"cannot import {module} ({type(error).__name__}: {error}); {advice}"
        ) from error
    exposed = [value for value in namespace.values() if isinstance(value, Pack)]
    packs = [pack for pack in registry.packs() if pack.module == module] or exposed
    packs = packs or [pack for pack in registry.packs() if within(pack.module, module)]
    if not packs:
        raise ConfigurationError(
            f"{module} makes no Pack; --pack takes the module that does, such as acme.pack"
        )
    return packs


def _module_at(path: Path) -> str:
    if not path.exists():
        raise ConfigurationError(f"{path} does not exist; --pack takes a module, such as acme.pack")
    parts, root = [path.stem] * (path.stem != "__init__"), path.parent
    while (root / "__init__.py").exists():
        parts, root = [root.name, *parts], root.parent
    sys.path.insert(0, str(root))
    return ".".join(parts)
