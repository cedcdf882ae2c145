"""What was read of a fetched release, kept so that the next check need not parse it again."""

import contextlib
import json
import sys
from collections.abc import Iterator
from pathlib import Path

from dlpatch.base.cache_dir import cache_folder, digest, replacing, stamp
from dlpatch.drift.source.reader import Reader, Reading
from dlpatch.drift.source.sources import Source


@contextlib.contextmanager
def remembering_reader(source: Source) -> Iterator[Reader]:
    """It forgets when the fetched file changes, or the code that reads it."""
    reader = Reader(source.files, source.engine)
    if not source.fetched:
        yield reader
        return
    path = cache_folder("readings", digest(__file__, sys.version, source.label, source.engine))
    files = (source.fetched, *Path(__file__).parents[1].rglob("*.py"))
    stamps = {str(file): stamp(str(file)) for file in files}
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
