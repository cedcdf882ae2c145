"""Caches what was read from a fetched release, so that the next check does not parse it again."""

import contextlib
import json
import sys
from collections.abc import Iterator

from dlpatch.base.cache_dir import cache_folder, digest, replacing, stamp
from dlpatch.drift.source.own_code import own_code_stamps
from dlpatch.drift.source.reader import Reader, Reading
from dlpatch.drift.source.sources import Source

__all__ = ["cached_reader"]


@contextlib.contextmanager
def cached_reader(source: Source) -> Iterator[Reader]:
    """Yields a reader whose readings stay cached until the fetched file or dlpatch's own code changes."""
    reader = Reader(source.files, source.engine)
    if not source.fetched:
        yield reader
        return
    path = cache_folder("readings", digest(__file__, sys.version, source.label, source.engine))
    stamps = own_code_stamps() | {str(source.fetched): stamp(str(source.fetched))}
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        cached = json.loads(path.read_bytes())
        if cached["files"] == stamps:
            reader.readings = {
                seam: Reading(**fields | {"signatures": tuple(fields["signatures"])})
                for seam, fields in cached["readings"].items()
            }
    known = len(reader.readings)
    yield reader
    if len(reader.readings) > known:
        readings = {seam: vars(reading) for seam, reading in reader.readings.items()}
        with contextlib.suppress(OSError), replacing(path) as scratch:
            scratch.write_text(json.dumps({"files": stamps, "readings": readings}))
