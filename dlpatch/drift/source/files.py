"""Gives access to a release's Python files, in a wheel or in folders."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Protocol

from dlpatch.base.cache_dir import Stamp, stamp
from dlpatch.errors import SourceError
from dlpatch.index.wheels import Wheel, is_compiled, refuse_oversized

__all__ = ["Files", "FolderFiles", "WheelFiles", "has_package"]


class Files(Protocol):
    """This is what the reader needs from a release. Paths are relative to the import root."""

    def read(self, path: str) -> bytes | None: ...

    def has_folder(self, path: str) -> bool: ...

    def has_compiled(self, stem: str) -> bool: ...

    def python_files(self, folder: str) -> Iterator[str]: ...


def has_package(files: Files, package: str) -> bool:
    stem = package.replace(".", "/")
    return files.read(f"{stem}.py") is not None or any(files.python_files(stem))


class WheelFiles:
    """Reads the files of a wheel."""

    def __init__(self, wheel: Wheel) -> None:
        self._wheel = wheel
        self._members = {re.sub(r"^[^/]+\.data/(pure|plat)lib/", "", name): name for name in wheel.members}
        sources = (PurePosixPath(name) for name in self._members if name.endswith(".py"))
        self._folders = {
            str(folder)
            for parent in {path.parent for path in sources}
            for folder in (parent, *parent.parents)
        }
        self._compiled = {re.sub(r"\.[^/]*$", "", name) for name in self._members if is_compiled(name)}

    def read(self, path: str) -> bytes | None:
        return self._wheel.read(self._members[path]) if path in self._members else None

    def has_folder(self, path: str) -> bool:
        return path in self._folders

    def has_compiled(self, stem: str) -> bool:
        return stem in self._compiled

    def python_files(self, folder: str) -> Iterator[str]:
        return (name for name in self._members if name.startswith(f"{folder}/") and name.endswith(".py"))


class FolderFiles:
    """Reads files from folders. It stamps every file that is asked for, so that a cached verdict expires."""

    def __init__(self, roots: Sequence[Path]) -> None:
        self._roots = roots
        self.stamps: dict[str, Stamp] = {}

    def read(self, path: str) -> bytes | None:
        for file in (root / path for root in self._roots):
            found = self.stamps[str(file)] = stamp(str(file))
            if found:
                refuse_oversized(str(file.parent), file.name, found[0])
                try:
                    return file.read_bytes()
                except OSError as error:
                    raise SourceError(f"Cannot read {file}: {error.strerror}.") from error
        return None

    def has_folder(self, path: str) -> bool:
        return any(self.python_files(path))

    def has_compiled(self, stem: str) -> bool:
        candidates = (file.name for root in self._roots for file in root.glob(f"{stem}.*"))
        return any(is_compiled(name) or name.endswith((".pyx", ".pyi", ".pyc")) for name in candidates)

    def python_files(self, folder: str) -> Iterator[str]:
        for root in self._roots:
            yield from (file.relative_to(root).as_posix() for file in (root / folder).rglob("*.py"))
