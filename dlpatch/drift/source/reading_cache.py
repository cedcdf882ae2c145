"""Caches what was read from a fetched release, so that the next check does not parse it again."""

import contextlib
import sys
from collections.abc import Iterator

from dlpatch.base.cache_dir import cache_folder, digest, load_entry, save_entry, stamp
from dlpatch.drift.source.own_code import own_code_stamps
from dlpatch.drift.source.reader import Reader
from dlpatch.drift.source.sources import Source

__all__ = ["cached_reader"]


@contextlib.contextmanager
def cached_reader(source: Source) -> Iterator[Reader]:
    """Yields a reader whose answers stay cached until the fetched file or dlpatch's own code changes."""
    reader = Reader(source.files, source.engine)
    if not source.fetched:
        yield reader
        return
    path = cache_folder("readings", digest(__file__, sys.version, source.label, source.engine))
    stamps = own_code_stamps() | {str(source.fetched): stamp(str(source.fetched))}
    if (cached := load_entry(path)) and cached["files"] == stamps:
        reader.answers = cached["answers"]
    known = dict(reader.answers)
    yield reader
    if reader.answers != known:
        save_entry(path, {"files": stamps, "answers": reader.answers})
