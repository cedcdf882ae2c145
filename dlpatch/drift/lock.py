"""Records the seams of tested releases in the locks of packs. This is the work of `dlpatch lock`."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Iterator

from dlpatch.base.cache_dir import cache_folder, replacing
from dlpatch.drift.compare import EVERYWHERE, seam_name, why_unreadable
from dlpatch.drift.dependencies import DECLARED, PackDependencies, Seam
from dlpatch.drift.lockfile import Lock, Record, lock_path, read_lock
from dlpatch.drift.source.reader import EXTERNAL, MODULE, Reader
from dlpatch.drift.source.sources import Source, open_source
from dlpatch.drift.source.syntax import gc_paused
from dlpatch.env import logger
from dlpatch.errors import LockError
from dlpatch.packs.pack import Pack

__all__ = ["lock_releases"]

_MAX_ALSO_IN = 8


def lock_releases(sources: list[str], packs: list[Pack], from_scratch: bool) -> Iterator[str]:
    """Adds the sources to the locks of the packs, and yields a line about each lock.

    With `from_scratch`, a lock keeps no other release. If a source cannot be locked, it raises SourceError
    or LockError before anything is written.
    """
    engines = sorted({pack.engine for pack in packs})
    locks: dict[Pack, tuple[PackDependencies, Lock]] = {}
    for text in sources:
        source = open_source(text, engines)
        reader = Reader(source.files, source.engine)
        for pack in (pack for pack in packs if pack.engine == source.engine):
            if pack not in locks:
                is_extended = not from_scratch and lock_path(pack).exists()
                locks[pack] = PackDependencies(pack), read_lock(pack) if is_extended else Lock(pack.engine)
            _record_release(*locks[pack], source, reader)
    for pack, (dependencies, lock) in locks.items():
        # A pack whose targets all lie outside the engine needs no lock.
        if dependencies.all or lock_path(pack).exists() or len(packs) == 1:
            yield _write(dependencies, lock)


def _write(dependencies: PackDependencies, lock: Lock) -> str:
    """Writes the lock without the seams that the pack no longer has, and returns a line that says so."""
    pack = dependencies.pack
    used = {name for dependency in dependencies.all for name in dependency.names}
    for version, records in lock.releases.items():
        lock.releases[version] = {name: record for name, record in records.items() if name in used}
    states = defaultdict(set)
    for records in lock.releases.values():
        for name, record in records.items():
            states[name].add(record.state)
    added = {dependency.names[0] for dependency in dependencies.all if dependency.role == "added"}
    for name in states:
        if states[name] == {"missing"} and name not in added:
            logger.warning("Pack %s imports %s, which no locked release has.", pack.name, name)
    path = lock_path(pack)
    outcome = "Wrote" if lock.write(path) else "Unchanged:"
    releases = ", ".join(map(str, sorted(lock.releases)))
    return f"{outcome} {path} (seams: {len(states)}; {pack.engine} {releases})"


@gc_paused()
def _record_release(dependencies: PackDependencies, lock: Lock, source: Source, reader: Reader) -> None:
    seams = dependencies.seams(source.version, functools.partial(seam_name, reader=reader))
    if problems := list(_problems(seams, reader)):
        raise LockError(
            f"Cannot lock {source.label} for pack {dependencies.pack.name}: {'; '.join(problems)}. "
            "Correct the target, or give the declaration a `versions=` range."
        )
    lock.releases[source.version] = {seam.name: _record(seam.name, reader) for seam in seams}
    for seam in seams:
        if reason := why_unreadable(seam, reader.read(seam.name)):
            logger.warning("%s is unresolved in %s: %s.", seam.name, source.label, reason)
        if not source.project:
            _cache_code(seam.name, reader)


def _problems(seams: list[Seam], reader: Reader) -> Iterator[str]:
    for seam in seams:
        state = reader.read(seam.name).state
        declared = [dependency for dependency in seam.dependencies if dependency.role in DECLARED]
        owners = ", ".join(sorted({each.patch.id if each.patch else "watched" for each in declared}))
        if "added" in seam.roles:
            if state == "found":
                yield f"{seam.name} ({owners}) is added, but exists"
        elif state == "missing" and declared:
            yield f"{seam.name} ({owners}) is missing"


def _record(name: str, reader: Reader) -> Record:
    reading = reader.read(name)
    if reading.state != "found":
        return Record(reading.state)
    also_in = () if reading.signatures in ((MODULE,), (EXTERNAL,)) else reader.modules_defining(name)
    if len(also_in) > _MAX_ALSO_IN:
        also_in = EVERYWHERE
    return Record("found", reading.signatures, reading.code, also_in)


def _cache_code(name: str, reader: Reader) -> None:
    """Saves a seam's code for later diffs: a lock holds only its hash, and this release is on no index."""
    code = reader.read(name).code
    path = cache_folder("code", code)
    if code and not path.exists():
        with contextlib.suppress(OSError), replacing(path) as scratch:
            scratch.write_text(reader.text(name), encoding="utf-8")
