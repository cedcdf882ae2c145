"""Finds the modules in a plugin's folder."""

import os
from pathlib import Path

from dlpatch.base.modules import within
from dlpatch.drift.usage.code import Code
from dlpatch.errors import SourceError

__all__ = ["read_plugin"]

_NOT_SOURCE = {"__pycache__", "node_modules", "site-packages", "dist-packages"}


def read_plugin(folder: Path, engine: str) -> tuple[Code, list[str]]:
    """Returns the code in a folder, and the names of its modules. Raises SourceError if there is none."""
    if not folder.exists():
        raise SourceError(f"{folder} does not exist. Give the folder of the plugin's source.")
    folder = folder.absolute()
    code, modules = Code(folder.parent, lambda _: False), []
    for file in [folder] if folder.is_file() else _python_files(folder, code):
        name = _module_name(file, folder)
        # Scripts in several folders may share a name, and a plugin may keep a folder that is named like the
        # engine.
        while name in code.paths or within(name, engine):
            name = f"_{name}"
        if code.add(name, file.relative_to(code.root).as_posix()):
            modules.append(name)
    if not modules:
        raise SourceError(f"{folder} holds no Python file. Give the folder of the plugin's source.")
    return code, modules


def _python_files(folder: Path, code: Code) -> list[Path]:
    def note(error: OSError) -> None:
        code.paths[error.filename], code.faults[error.filename] = Path(error.filename), str(error.strerror)

    files = []
    for place, folders, names in os.walk(folder, onerror=note):
        is_copy = "pyproject.toml" in names or "setup.py" in names
        skipped = _NOT_SOURCE | ({"build"} if is_copy else set())
        folders[:] = sorted(
            name
            for name in folders
            if not name.startswith(".")
            and name not in skipped
            and not os.path.exists(os.path.join(place, name, "pyvenv.cfg"))
        )
        files += [Path(place, name) for name in sorted(names) if name.endswith(".py")]
    return files


def _module_name(file: Path, folder: Path) -> str:
    """Returns the name from the outermost package on. A folder inside a package needs no `__init__.py`."""
    inside = [parent for parent in file.parents if parent == folder or folder in parent.parents]
    top = next((parent for parent in reversed(inside) if (parent / "__init__.py").exists()), None)
    while top and (top.parent / "__init__.py").exists():
        top = top.parent
    root = top.parent if top else folder if inside else file.parent
    parts = file.relative_to(root).with_suffix("").parts
    return ".".join(parts[:-1] if parts[-1] == "__init__" else parts)
