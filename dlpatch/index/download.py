"""Fetches part of a remote wheel into the cache, by range requests where the server allows them."""

import atexit
import contextlib
import copy
import errno
import hashlib
import io
import os
import shutil
import tempfile
import threading
import zipfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, cast

from packaging.utils import canonicalize_name
from packaging.version import Version

from dlpatch.base.cache_dir import cache_folder, digest, replacing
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
_MOVE_CACHE = "Set XDG_CACHE_HOME to a writable folder with some space."


def fetch_sources(index: Index, project: str, version: Version | None) -> Wheel:
    """Fetches the Python files of a release, by default the newest. They are cached while the wheel stays."""
    version = version or index.wheel(project, None).version
    label = f"{project} {version}"
    path = cache_folder("releases", index.cache_key, f"{canonicalize_name(project)}-{version}.zip")
    cached, origin = _cached(path, label)
    try:
        link = index.wheel(project, version)
    except NetworkError as error:
        if not cached:
            raise
        logger.warning("%s The cached copy of %s is read instead.", error, label)
        return cached
    if link.local_path:
        with link.local_path.open("rb") as local:
            _verify(link, local)
        return Wheel(link.local_path)
    if cached and origin == link.checksum:
        return cached
    if not _is_writable(path.parent):
        logger.warning("Cannot write to %s, so nothing is cached. %s", path.parent, _MOVE_CACHE)
        path = Path(tempfile.mkdtemp(prefix="dlpatch-"), path.name)
        atexit.register(shutil.rmtree, path.parent, ignore_errors=True)
    with _reporting_full_disk(path.parent), _open(index, link, path.parent) as file:
        with reporting_damage(link.filename), zipfile.ZipFile(file) as remote:
            published = link.checksum or _fingerprint(remote.infolist())
        if cached and origin == published:
            return cached
        with replacing(path) as scratch:
            _copy(file, link, is_source, scratch, published)
    return Wheel(path, label)


def copy_members(index: Index, link: Link, wanted: Callable[[str], bool], destination: Path) -> None:
    """Copies the wanted members of a wheel into a new archive. The whole wheel is fetched and verified."""
    with _open(index, link, destination.parent, whole=True) as file:
        _copy(file, link, wanted, destination, "")


def _cached(path: Path, label: str) -> tuple[Wheel | None, str]:
    """Returns the cached part of a wheel if it is whole, and what identifies the wheel that it came from."""
    with contextlib.suppress(OSError, SourceError):
        wheel = Wheel(path, label)
        origin, _, fingerprint = wheel.comment.decode("latin-1").rpartition(" ")
        if origin and fingerprint == _fingerprint(wheel.members.values()):
            return wheel, origin
    return None, ""


def _fingerprint(members: Iterable[zipfile.ZipInfo]) -> str:
    return digest([(info.filename, info.CRC, info.file_size) for info in members])


def _is_writable(folder: Path) -> bool:
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return os.access(folder, os.W_OK)


@contextlib.contextmanager
def _reporting_full_disk(folder: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SourceError) as error:
        cause = error if isinstance(error, OSError) else error.__cause__
        if getattr(cause, "errno", None) not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise SourceError(f"There is no space left for the cache in {folder}. {_MOVE_CACHE}") from error


def _copy(file: IO[bytes], link: Link, wanted: Callable[[str], bool], destination: Path, origin: str) -> None:
    """Copies the wanted members into a new archive, still compressed, and verifies them."""
    with reporting_damage(link.filename):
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
            archive.comment = f"{origin} {_fingerprint(archive.filelist)}".encode("latin-1", "replace")
        with zipfile.ZipFile(destination) as archive:
            if broken := archive.testzip():
                raise zipfile.BadZipFile(f"bad checksum of {broken}")


@contextlib.contextmanager
def _open(index: Index, link: Link, scratch_folder: Path, whole: bool = False) -> Iterator[IO[bytes]]:
    """Yields the wheel as a file.

    Where all of it is at hand, it has been checked against the index's hash.
    """
    if link.local_path:
        with link.local_path.open("rb") as file:
            _verify(link, file)
            yield file
        return
    with tempfile.TemporaryFile(dir=scratch_folder) as spare:
        size = ""
        if not whole:
            with index.session.get(link.url, _range_headers(0, 1)) as response:
                if response.status_code == _PARTIAL_CONTENT:
                    size = response.headers.get("Content-Range", "").rpartition("/")[2]
                else:
                    _save(link, response.iter_bytes(), spare)
        if size.isdigit() and int(size) > _TAIL_BYTES:
            yield cast(IO[bytes], _RemoteFile(index, link, int(size), spare))
            return
        if not spare.tell():
            with index.session.get(link.url, {"Accept-Encoding": "identity"}) as response:
                _save(link, response.iter_bytes(), spare)
        yield spare


def _save(link: Link, chunks: Iterable[bytes], file: IO[bytes]) -> None:
    file.writelines(chunks)
    _verify(link, file)


def _verify(link: Link, file: IO[bytes]) -> None:
    algorithm, _, expected = (link.checksum or "").partition("=")
    if not algorithm:
        return
    hasher = hashlib.new(algorithm, usedforsecurity=False)
    file.seek(0)
    while chunk := file.read(_TAIL_BYTES):
        hasher.update(chunk)
    if hasher.hexdigest() != expected:
        raise SourceError(
            f"{link.filename} does not have the {algorithm} hash that the index gives for it, so it is not "
            "used. The file was damaged or replaced. Tell the index's maintainers."
        )


def _range_headers(start: int, end: int) -> dict[str, str]:
    # A range of a compressed response would not be that range of the file.
    return {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}


class _RemoteFile(io.RawIOBase):
    """Reads a file on a server by range requests, and keeps what it has fetched in memory."""

    def __init__(self, index: Index, link: Link, size: int, spare: IO[bytes]) -> None:
        self._index, self._link, self._size = index, link, size
        # It holds the whole wheel, once a server has answered a range request with that.
        self._spare, self._has_whole, self._spare_lock = spare, False, threading.Lock()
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

    def _keep_whole(self, chunks: Iterable[bytes]) -> None:
        with self._spare_lock:
            if not self._has_whole:
                self._spare.truncate(self._spare.seek(0))
                _save(self._link, chunks, self._spare)
                self._spare.flush()
                self._has_whole = True

    def _fetch(self, span: tuple[int, int]) -> tuple[int, bytes]:
        start, end = span
        data = bytearray()
        if not self._has_whole:
            with self._index.session.get(self._link.url, _range_headers(start, end)) as response:
                if response.status_code != _PARTIAL_CONTENT:
                    self._keep_whole(response.iter_bytes())
                for chunk in response.iter_bytes() if response.status_code == _PARTIAL_CONTENT else ():
                    data += chunk
                    if len(data) > end - start:
                        break
        if self._has_whole:
            data = bytearray(os.pread(self._spare.fileno(), end - start, start))
        if len(data) != end - start:
            raise NetworkError(
                f"The index sent {len(data)} bytes of {self._link.filename}, not {end - start}. Try again."
            )
        return start, bytes(data)
