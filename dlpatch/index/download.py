"""Fetches part of a remote wheel into the cache, by range requests where the server allows them."""

import atexit
import contextlib
import copy
import io
import os
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, cast

from packaging.utils import canonicalize_name
from packaging.version import Version

from dlpatch.base.cache_dir import cache_folder, replacing
from dlpatch.env import logger
from dlpatch.errors import NetworkError, SourceError
from dlpatch.index.client import Index, Link
from dlpatch.index.wheels import Wheel, is_compiled, is_source, refuse_oversized, reporting_damage

__all__ = ["copy_members", "fetch_sources"]

_TAIL_BYTES = 1 << 20  # holds the whole directory of most wheels
_MAX_GAP_BYTES = 256 << 10  # a gap this small is cheaper to fetch than another request
_MAX_REQUEST_BYTES = 4 << 20
_CONNECTIONS = 8
_PARTIAL_CONTENT = 206


def fetch_sources(index: Index, project: str, version: Version | None) -> Wheel:
    """Fetches the Python files of a release, by default the newest. A cached version needs no network."""
    version = version or index.wheel(project, None).version
    label = f"{project} {version}"
    path = cache_folder("releases", index.cache_key, f"{canonicalize_name(project)}-{version}.zip")
    with contextlib.suppress(OSError, SourceError):
        return Wheel(path, label)
    link = index.wheel(project, version)
    if link.local_path:
        return Wheel(link.local_path)
    if not _is_writable(path.parent):
        logger.warning(
            "Cannot write to %s, so nothing is cached. Set XDG_CACHE_HOME to a writable folder.", path.parent
        )
        path = Path(tempfile.mkdtemp(prefix="dlpatch-"), path.name)
        atexit.register(shutil.rmtree, path.parent, ignore_errors=True)
    with replacing(path) as scratch:
        copy_members(index, link, is_source, scratch)
    return Wheel(path, label)


def _is_writable(folder: Path) -> bool:
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return os.access(folder, os.W_OK)


def copy_members(index: Index, link: Link, wanted: Callable[[str], bool], destination: Path) -> None:
    """Copies the wanted members of a wheel into a new archive, still compressed, and verifies them."""
    with _open(index, link, destination.parent) as file, reporting_damage(link.filename):
        with zipfile.ZipFile(file) as wheel:
            members = sorted(wheel.infolist(), key=lambda info: info.header_offset)
            ends = [*(info.header_offset for info in members[1:]), wheel.start_dir]
        chosen = [(info, end) for info, end in zip(members, ends, strict=False) if wanted(info.filename)]
        for info, end in chosen:
            if is_source(info.filename):
                refuse_oversized(link.filename, info.filename, max(info.file_size, end - info.header_offset))
        if isinstance(file, _RemoteFile):
            file.prefetch([(info.header_offset, end) for info, end in chosen])
        with destination.open("wb") as output, zipfile.ZipFile(output, "w") as archive:
            for info, end in chosen:
                file.seek(info.header_offset)
                moved = copy.copy(info)
                moved.header_offset = output.tell()
                output.write(file.read(end - info.header_offset))
                archive.filelist.append(moved)
            archive.start_dir = output.tell()
            if wanted is is_source:  # The names of compiled files explain why a module cannot be read.
                for info in members:
                    if is_compiled(info.filename):
                        archive.writestr(info.filename, b"")
        with zipfile.ZipFile(destination) as archive:
            if broken := archive.testzip():
                raise zipfile.BadZipFile(f"bad checksum of {broken}")


@contextlib.contextmanager
def _open(index: Index, link: Link, scratch_folder: Path) -> Iterator[IO[bytes]]:
    if link.local_path:
        with link.local_path.open("rb") as file:
            yield file
        return
    with tempfile.TemporaryFile(dir=scratch_folder) as whole:
        with index.session.get(link.url, _range_headers(0, 1)) as response:
            size = response.headers.get("Content-Range", "").rpartition("/")[2]
            if response.status_code != _PARTIAL_CONTENT:
                whole.writelines(response.iter_bytes())
        yield cast(IO[bytes], _RemoteFile(index, link, int(size))) if size.isdigit() else whole


def _range_headers(start: int, end: int) -> dict[str, str]:
    # A range of a compressed response would not be that range of the file.
    return {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}


class _RemoteFile(io.RawIOBase):
    """Reads a file on a server by range requests, and keeps what it has fetched in memory."""

    def __init__(self, index: Index, link: Link, size: int) -> None:
        self._index, self._link, self._size = index, link, size
        self._position = 0
        self._pieces = [self._fetch((max(size - _TAIL_BYTES, 0), size))]

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(offset + (0, self._position, self._size)[whence], 0)
        return self._position

    def read(self, size: int = -1) -> bytes:
        start, end = self._position, self._size if size < 0 else min(self._position + size, self._size)
        if end <= start:
            return b""
        if not self._holding(start, end):
            self._pieces.append(self._fetch((start, end)))
        offset, data = self._holding(start, end)[0]
        self._position = end
        return data[start - offset : end - offset]

    def prefetch(self, spans: list[tuple[int, int]]) -> None:
        merged: list[tuple[int, int]] = []
        for start, end in spans:
            is_close = merged and start - merged[-1][1] <= _MAX_GAP_BYTES
            if is_close and end - merged[-1][0] <= _MAX_REQUEST_BYTES:
                merged[-1] = (merged[-1][0], end)
            elif not self._holding(start, end):
                merged.append((start, end))
        with ThreadPoolExecutor(_CONNECTIONS) as pool:
            self._pieces += pool.map(self._fetch, merged)

    def _holding(self, start: int, end: int) -> list[tuple[int, bytes]]:
        return [
            (offset, data) for offset, data in self._pieces if offset <= start and end <= offset + len(data)
        ]

    def _fetch(self, span: tuple[int, int]) -> tuple[int, bytes]:
        start, end = span
        data = bytearray()
        with self._index.session.get(self._link.url, _range_headers(start, end)) as response:
            for chunk in response.iter_bytes() if response.status_code == _PARTIAL_CONTENT else ():
                data += chunk
                if len(data) > end - start:
                    break
        if len(data) != end - start:
            raise NetworkError(
                f"The index sent {len(data)} bytes of {self._link.filename}, not {end - start}. Try again."
            )
        return start, bytes(data)
