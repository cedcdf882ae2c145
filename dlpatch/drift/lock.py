"""Records the seams of tested releases in the locks of packs. This is the work of `dlpatch lock`."""

import contextlib
import fcntl
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from packaging.version import Version

from dlpatch.drift.compare import entry_points, unimplemented
from dlpatch.drift.compatibility import why_unfit
from dlpatch.drift.dependencies import PackDependencies
from dlpatch.drift.diffs import cache_code
from dlpatch.drift.findings import record_of, why_unreadable
from dlpatch.drift.lockfile import Lock, Record, lock_path, read_lock
from dlpatch.drift.seams import Seam
from dlpatch.drift.source.reader import Reader
from dlpatch.drift.source.reading_cache import cached_reader
from dlpatch.drift.source.sources import Source, open_source
from dlpatch.drift.source.syntax import reading_trees
from dlpatch.env import logger
from dlpatch.errors import LockError, suggestion
from dlpatch.packs.pack import Pack

__all__ = ["lock_releases"]


@dataclass
class _Update:
    """An update holds the records that one command adds to the lock of one pack."""

    dependencies: PackDependencies
    releases: dict[Version, dict[str, Record]] = field(default_factory=dict)
    imported: set[str] = field(default_factory=set)


def lock_releases(sources: list[str], packs: list[Pack], *, only: bool) -> list[str]:
    """Adds the sources to the locks of the packs, and returns a line about each lock.

    With `only`, a lock keeps no other release. If a source cannot be locked, it raises SourceError or
    LockError before anything is written.
    """
    engines = sorted({pack.engine for pack in packs})
    updates: dict[Pack, _Update] = {}
    for text in sources:
        source = open_source(text, engines)
        with cached_reader(source) as reader, reading_trees():
            for pack in (pack for pack in packs if pack.engine == source.engine):
                if pack not in updates:
                    updates[pack] = _Update(PackDependencies(pack))
                _record_release(updates[pack], source, reader)
    # A pack whose targets all lie outside the engine needs no lock.
    needed = [
        p
        for p, update in updates.items()
        if any(update.releases.values()) or lock_path(p).exists() or len(packs) == 1
    ]
    with _alone_in(os.path.dirname(os.path.realpath(lock_path(pack))) for pack in needed):
        locks = {pack: _merged(updates[pack], only) for pack in needed}
        return [_write(pack, lock) for pack, lock in locks.items()]


@contextlib.contextmanager
def _alone_in(folders: Iterable[str]) -> Iterator[None]:
    """Waits until no other `lock` command writes in these folders."""
    with contextlib.ExitStack() as stack:
        for folder in sorted(set(folders)):
            stack.callback(os.close, handle := os.open(folder, os.O_RDONLY))
            fcntl.flock(handle, fcntl.LOCK_EX)
            if not os.access(folder, os.W_OK):
                raise LockError(f"Cannot write a lock in {folder}, so none was written.")
        yield


def _merged(update: _Update, only: bool) -> Lock:
    pack = update.dependencies.pack
    lock = read_lock(pack) if lock_path(pack).exists() else Lock(pack.engine)
    for version, records in update.releases.items():
        before = lock.releases.get(version, {})
        known = {
            name: record
            for name, record in records.items()
            if before.get(name, record) != record and before[name].state == "found"
        }
        if lost := [name for name, record in known.items() if record.state != "found"]:
            raise LockError(
                f"The lock of pack {pack.name} has a record of {', '.join(lost)} in {pack.engine} {version}, "
                "which this source would lose. Give the source of that release, or another version in "
                "DLPATCH_VERSIONS."
            )
        if changed := [
            name
            for name, record in known.items()
            if record.code and before[name].code not in ("", record.code)
        ]:
            logger.warning(
                "%s %s was locked with other code in %s.", pack.engine, version, ", ".join(changed)
            )
    lock.releases = update.releases if only else lock.releases | update.releases
    for name in sorted(update.imported):
        if all(records.get(name, Record("missing")).state == "missing" for records in lock.releases.values()):
            logger.warning("Pack %s imports %s, which no locked release has.", pack.name, name)
    return lock


def _write(pack: Pack, lock: Lock) -> str:
    path = lock_path(pack)
    outcome = "Wrote" if lock.write(path) else "Unchanged:"
    count = len({name for records in lock.releases.values() for name in records})
    return f"{outcome} {path} (seams: {count}; {pack.engine} {', '.join(map(str, sorted(lock.releases)))})"


def _record_release(update: _Update, source: Source, reader: Reader) -> None:
    dependencies = update.dependencies
    seams = dependencies.seams(source.version, reader)
    problems = [problem for seam in seams.by_name.values() for problem in _problems(seam, reader)]
    used = {
        feature for seam in seams.by_name.values() for each in seam.dependencies for feature in each.features
    }
    problems += [
        f"an entry of the feature {f.name} is missing" for f in used if f and entry_points(f, reader) is None
    ]
    if problems:
        raise LockError(
            f"Cannot lock {source.label} for pack {dependencies.pack.name}: {'; '.join(problems)}. "
            "Correct that, or give the declaration a `versions=` range."
        )
    records = {}
    for seam in (*unimplemented(seams, reader), *seams.by_name.values()):
        reading = reader.read(seam.name)
        if reading.state != "found" and seam.is_member and not seam.is_declared:
            # It is the code's own attribute, or that of a base class in another distribution.
            if reading.state == "unresolved" or any(
                each.usage and each.usage.sets for each in seam.dependencies
            ):
                continue
        elif reason := why_unreadable(seam, reading):
            logger.warning("%s is unresolved in %s: %s.", seam.name, source.label, reason)
        records[seam.name] = record_of(seam, reader)
        if not source.project and records[seam.name].code:
            cache_code(seam.name, reader)
        if any(each.role == "imported" and not each.has_fallback for each in seam.dependencies):
            update.imported.add(seam.name)
    if update.releases.setdefault(source.version, records) != records:
        raise LockError(f"Two of the sources are {source.engine} {source.version}, and their code differs.")


def _problems(seam: Seam, reader: Reader) -> Iterator[str]:
    reading = reader.read(seam.name)
    owners = defaultdict(list)
    for dependency in seam.dependencies:
        owners[dependency.is_required].append(
            dependency.patch.id if dependency.patch else dependency.role or ""
        )
    if reading.is_fault:
        yield f"{seam.name} cannot be read, because {reading.reason}"
    elif "added" in seam.roles:
        if reading.state == "found" and not reading.only_on_instances:
            yield f"{seam.name} is added, but exists"
    elif reading.state == "missing" and owners[True]:
        hint = suggestion(seam.last_name, reader.names_beside(seam.name))
        yield f"{seam.name} ({', '.join(sorted(set(owners[True])))}) is missing{hint}"
    elif reading.state == "found" and not why_unreadable(seam, reading):
        reasons = (why_unfit(seam, dependency, reader) for dependency in seam.dependencies)
        yield from (f"{seam.name} cannot be patched, because {reason}" for reason in reasons if reason)
