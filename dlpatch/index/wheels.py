"""Reads a wheel's members in memory. Nothing is ever unpacked or run."""

import contextlib
import email.parser
import errno
import zipfile
import zlib
from collections.abc import Iterator
from email.message import Message
from pathlib import Path

from dlpatch.errors import SourceError

__all__ = ["MEMBER_LIMIT", "Wheel", "is_compiled", "is_source", "refuse_oversized", "reporting_damage"]

# This is far above any module that is written by hand, and small enough to parse.
MEMBER_LIMIT = 8 << 20


def is_source(member: str) -> bool:
    """Tells whether the static check may need this member."""
    return member.endswith((".py", ".dist-info/METADATA"))


def is_compiled(member: str) -> bool:
    name = member.rpartition("/")[2]
    return name.endswith((".so", ".pyd", ".dylib", ".dll")) or ".so." in name


@contextlib.contextmanager
def reporting_damage(label: str, discard: Path | None = None) -> Iterator[None]:
    """Turns the errors of a damaged archive into SourceError, and then deletes the file `discard`."""
    try:
        yield
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError, OSError) as error:
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            raise SourceError(f"Cannot read {label}: {error}.") from error
        if discard:
            discard.unlink(missing_ok=True)
        remedy = "The cached copy is now removed, so try again." if discard else "Download or build it again."
        raise SourceError(f"{label} is a damaged wheel ({error}). {remedy}") from error


def refuse_oversized(label: str, member: str, size: int) -> None:
    if size > MEMBER_LIMIT:
        raise SourceError(
            f"{member} in {label} is too large to read. It has {size >> 20} MiB, "
            f"and the limit is {MEMBER_LIMIT >> 20} MiB."
        )


class Wheel:
    """Reads a wheel file, or the cached part of one. Every method raises SourceError if it is damaged."""

    def __init__(self, path: Path, cached_as: str | None = None) -> None:
        self.path = path
        self.label = cached_as or str(path)
        self._discard = path if cached_as else None
        with reporting_damage(self.label, self._discard), zipfile.ZipFile(path) as archive:
            self.members = {info.filename: info for info in archive.infolist()}
            self.comment = archive.comment
        for name, info in self.members.items():
            if is_source(name):
                refuse_oversized(self.label, name, max(info.file_size, info.compress_size))
        self._archive: zipfile.ZipFile | None = None

    def __del__(self) -> None:
        if archive := getattr(self, "_archive", None):
            archive.close()

    def read(self, member: str) -> bytes:
        with reporting_damage(self.label, self._discard):
            self._archive = self._archive or zipfile.ZipFile(self.path)
            with self._archive.open(member) as file:
                # The size is given so that a member that understates it is not inflated further.
                return file.read(self.members[member].file_size + 1)

    def metadata(self) -> Message:
        names = [
            name for name in self.members if name.endswith(".dist-info/METADATA") and name.count("/") == 1
        ]
        headers = email.parser.BytesHeaderParser().parsebytes(self.read(names[0]) if names else b"")
        if "Name" not in headers or "Version" not in headers:
            raise SourceError(
                f"{self.label} is a damaged wheel. It has no METADATA with a name and a version."
            )
        return headers
