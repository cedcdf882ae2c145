"""Reads the modules of a pack or a plugin."""

import ast
import copy
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from dlpatch.base.modules import within
from dlpatch.drift.source.files import FolderFiles
from dlpatch.drift.source.syntax import Function, dotted, parse
from dlpatch.drift.usage.frames import Frame
from dlpatch.errors import LockError, SourceError

__all__ = ["Code", "PackCode", "units_of"]

_SHARED_BY_ADAPTERS = "dlpatch.engines.shared"


class Code:
    """Reads the modules under one import root that `is_own` accepts."""

    def __init__(self, root: Path, is_own: Callable[[str], bool]) -> None:
        self.root, self._is_own = root, is_own
        self.files = FolderFiles([root])
        #: The file of each module that has been read.
        self.paths: dict[str, Path] = {}
        #: Why each module that exists could not be read.
        self.faults: dict[str, str] = {}
        self._frames: dict[str, Frame | None] = {}

    def module(self, name: str) -> Frame | None:
        """Returns a module's frame, or None if it is not one of this code or cannot be read."""
        if name not in self._frames:
            self._frames[name] = None
            stem = name.replace(".", "/")
            for path in (f"{stem}/__init__.py", f"{stem}.py") if self._is_own(name) else ():
                if self.add(name, path):
                    break
        return self._frames[name]

    def add(self, name: str, path: str) -> bool:
        """Reads a file as the module of this name. Returns whether the file exists."""
        try:
            if (source := self.files.read(path)) is None:
                return False
            self._frames[name] = Frame(parse(source), name, path.endswith("__init__.py"))
        except (SyntaxError, SourceError) as error:
            self._frames[name], self.faults[name] = None, str(error)
        self.paths[name] = self.root / path
        return True

    def locate(self, parts: list[str]) -> tuple[str, str] | None:
        """Returns the module that holds a dotted name and the top-level name in it, or None."""
        for length in range(len(parts), 0, -1):
            if self.module(module := ".".join(parts[:length])):
                return module, "".join(parts[length : length + 1])
        return None


class PackCode(Code):
    """Reads the modules of a pack's package. For a pack in a single file, it reads the files beside it."""

    def __init__(self, module: str, file: str, engine: str) -> None:
        self._module, self._file, self._engine = module, Path(file).absolute(), engine
        self._package = module if self._file.stem == "__init__" else module.rpartition(".")[0]
        super().__init__(
            self._file.parents[len(self._package.split(".")) if self._package else 0], self._owns
        )
        self.add(module, self._file.relative_to(self.root).as_posix())

    def entry_modules(self) -> list[str]:
        """Returns the modules that belong to the pack even if nothing imports them.

        For a `pack.py` or `__init__.py` that is the whole folder, because engines load some modules by name.
        """
        if not self._package or self._file.stem not in ("pack", "__init__"):
            return [self._module]
        paths = sorted(self.files.python_files(self._package.replace(".", "/")))
        modules = [path.removesuffix(".py").removesuffix("/__init__").replace("/", ".") for path in paths]
        below = ((module, module.removeprefix(self._package).split(".")) for module in modules)
        return [m for m, parts in below if not any(part.startswith(("test", "conftest")) for part in parts)]

    def raise_faults(self) -> None:
        """Raises LockError if a module that was asked for could not be read."""
        for module, fault in self.faults.items():
            raise LockError(f"Cannot parse {module}, which is part of the pack: {fault}.")

    def _owns(self, module: str) -> bool:
        if within(module, self._engine):
            return False
        if self._module.startswith("dlpatch."):
            return within(module, self._package) or within(module, _SHARED_BY_ADAPTERS)
        if self._package:
            return within(module, self._package.partition(".")[0])
        installed = self.root.name in ("site-packages", "dist-packages")
        return not installed and module.partition(".")[0] not in ("dlpatch", *sys.stdlib_module_names)


def units_of(module: Frame) -> Iterator[tuple[str, ast.stmt]]:
    """Yields each top-level statement with the name that it defines. An import yields one for each name."""
    assert isinstance(module.node, ast.Module)
    for node in module.node.body:
        if isinstance(node, Function | ast.ClassDef):
            yield node.name, node
        elif isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                single = copy.copy(node)
                single.names = [alias]
                yield alias.asname or alias.name.partition(".")[0], ast.copy_location(single, alias)
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            yield "".join(dotted(node.targets[0] if isinstance(node, ast.Assign) else node.target)[:1]), node
        else:
            yield "", node
