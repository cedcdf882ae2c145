"""Recording the seams of tested releases."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Iterator

from dlpatch.base.cache_dir import cache_folder, replacing
from dlpatch.drift.compare import EVERYWHERE, seam_name, unreadable
from dlpatch.drift.dependencies import DECLARED, Leans, Seam
from dlpatch.drift.lockfile import Lock, Record, lock_path, read_lock
from dlpatch.drift.source.reader import MODULE, OUTSIDE, Reader
from dlpatch.drift.source.sources import Source, open_source
from dlpatch.drift.source.syntax import holding_trees
from dlpatch.env import logger
from dlpatch.errors import LockError
from dlpatch.packs.pack import Pack

_MOST_NAMESAKES = 8


def lock_releases(sources: list[str], packs: list[Pack], afresh: bool) -> Iterator[str]:
    """Yields a line for each lock. Raises SourceError or LockError before anything is written."""
    engines = sorted({pack.engine for pack in packs})
    locks: dict[Pack, tuple[Leans, Lock]] = {}
    for text in sources:
        source = open_source(text, engines)
        reader = Reader(source.files, source.engine)
        for pack in (pack for pack in packs if pack.engine == source.engine):
            if pack not in locks:
                kept = not afresh and lock_path(pack).exists()
                locks[pack] = Leans(pack), read_lock(pack) if kept else Lock(pack.engine)
            _record_release(*locks[pack], source, reader)
    for pack, (leans, lock) in locks.items():
        path = lock_path(pack)
        if not leans.all and not path.exists() and len(packs) > 1:
            continue  # all its targets lie outside the engine
        used = {name for lean in leans.all for name in lean.names}
        for version, records in lock.releases.items():
            lock.releases[version] = {name: record for name, record in records.items() if name in used}
        states = defaultdict(set)
        for records in lock.releases.values():
            for name, record in records.items():
                states[name].add(record.state)
        added = {lean.names[0] for lean in leans.all if lean.role == "added"}
        for name in (name for name in states if states[name] == {"missing"} and name not in added):
            logger.warning("pack %s imports %s, which no locked release has", pack.name, name)
        done = "Wrote" if lock.write(path) else "Unchanged:"
        releases = ", ".join(map(str, sorted(lock.releases)))
        yield f"{done} {path} (seams: {len(states)}; {pack.engine} {releases})"


@holding_trees()
def _record_release(leans: Leans, lock: Lock, source: Source, reader: Reader) -> None:
    seams = leans.seams(source.version, functools.partial(seam_name, reader=reader))
    if problems := list(_problems(seams, reader)):
        raise LockError(
            f"cannot lock {source.label} for pack {leans.pack.name}: {'; '.join(problems)}. "
            "Correct the target, or give the declaration a `versions=` range"
        )
    lock.releases[source.version] = {seam.name: _record(seam.name, reader) for seam in seams}
    for seam in seams:
        reading = reader.read(seam.name)
        if reason := unreadable(seam, reading):
            logger.warning("%s is unresolved in %s: %s", seam.name, source.label, reason)
        if not source.project:
            _keep_text(seam.name, reader)


def _problems(seams: list[Seam], reader: Reader) -> Iterator[str]:
    for seam in seams:
        state = reader.read(seam.name).state
        who = ", ".join(
            sorted(
                {lean.patch.id if lean.patch else "watched" for lean in seam.leans if lean.role in DECLARED}
            )
        )
        if "added" in seam.roles:
            if state == "found":
                yield f"{seam.name} ({who}) is added, but exists"
        elif state == "missing" and who:
            yield f"{seam.name} ({who}) is missing"


def _record(name: str, reader: Reader) -> Record:
    reading = reader.read(name)
    if reading.state != "found":
        return Record(reading.state)
    others = () if reading.signatures in ((MODULE,), (OUTSIDE,)) else reader.namesakes(name)
    return Record(
        "found", reading.signatures, reading.code, others if len(others) <= _MOST_NAMESAKES else EVERYWHERE
    )


def _keep_text(name: str, reader: Reader) -> None:
    """A lock holds only hashes. A release that is on no index leaves its code here, for later diffs."""
    code = reader.read(name).code
    path = cache_folder("code", code)
    if code and not path.exists():
        with contextlib.suppress(OSError), replacing(path) as scratch:
            scratch.write_text(reader.text(name), encoding="utf-8")
