"""Reads and writes lock files.

Each release names a base, and a seam lists only the releases in which it differs from that base. So a release
that changes no seam adds one line, and two branches that each add a release can be merged line by line.
"""

import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from packaging.version import Version

from dlpatch.base.cache_dir import replacing
from dlpatch.base.toml import read_toml
from dlpatch.drift.source import signatures
from dlpatch.errors import LockError
from dlpatch.packs.pack import Pack

__all__ = ["FORMAT", "Lock", "Record", "lock_path", "read_lock"]

FORMAT = 2
_UNUSED = "unused"
_HEADER = "# Written by `dlpatch lock`. What the entries of a release leave out is as in its base."
# A file that is cut short would otherwise be a valid lock with fewer seams.
_END = "end of lock"


@dataclass(frozen=True)
class Record:
    """A record is what the lock knows about one seam in one release."""

    state: Literal["found", "missing", "unresolved"]
    signatures: tuple[str, ...] = ()
    code: str = ""
    also_in: tuple[str, ...] = ()  # other modules that define the same name, so it did not move there


@dataclass
class Lock:
    """A lock holds the record of each seam of a pack, for each release that was tested."""

    engine: str
    releases: dict[Version, dict[str, Record]] = field(default_factory=dict)

    def baseline(self, version: Version) -> Version:
        """Returns the highest locked release that is not above `version`, or else the lowest."""
        return max((locked for locked in self.releases if locked <= version), default=min(self.releases))

    def text(self) -> str:
        versions = sorted(self.releases)
        lines = [_HEADER, f"format = {FORMAT}", f"engine = {json.dumps(self.engine)}", "releases = ["]
        bases = ["", *(f', base = "{version}"' for version in versions)]
        lines += [
            *(f'    {{ version = "{v}"{base} }},' for v, base in zip(versions, bases, strict=False)),
            "]",
        ]
        for seam in sorted({seam for records in self.releases.values() for seam in records}):
            lines += ["", f"[{json.dumps(seam, ensure_ascii=False)}]"]
            previous, last_found = None, Record("found")
            for version in versions:
                record = self.releases[version].get(seam)
                if record != previous:
                    lines.append(f'"{version}" = {_entry(record, last_found)}')
                previous = record
                last_found = record if record and record.state == "found" else last_found
        return "\n".join([*lines, "", f'["{_END}"]', ""])

    def write(self, path: Path) -> bool:
        """Writes the lock, and returns whether the file changed. Raises LockError."""
        content = self.text().encode()
        try:
            if path.is_file() and path.read_bytes() == content:
                return False
            with replacing(path) as scratch:
                scratch.write_bytes(content)
        except OSError as error:
            raise LockError(f"Cannot write the lock {path}: {error.strerror}.") from error
        return True


def lock_path(pack: Pack) -> Path:
    return Path(pack.file or "pack.py").with_name(f"{pack.name}.lock")


def read_lock(pack: Pack) -> Lock:
    """Reads the lock of a pack. Raises LockError if there is none, or if it is damaged."""
    path = lock_path(pack)
    try:
        data = read_toml(path)
        if isinstance(data["format"], int) and data["format"] > FORMAT:
            raise LockError(
                f"The lock {path} has format {data['format']}, but this dlpatch reads formats up to "
                f"{FORMAT}. Upgrade dlpatch."
            )
        lock = _parse(data)
        if lock.engine != pack.engine:
            raise ValueError(f"it is for {lock.engine}, and the pack is for {pack.engine}")
    except FileNotFoundError:
        raise LockError(
            f"The pack {pack.name} has no lock at {path}. Make one from a release that you tested: "
            f"dlpatch lock {pack.engine}==VERSION --pack {pack.module}"
        ) from None
    except (OSError, ValueError, KeyError, TypeError, AttributeError, SyntaxError) as error:
        problem = f"the key {error} is missing" if isinstance(error, KeyError) else error
        raise LockError(
            f"The lock {path} is damaged ({problem}). Restore it, or delete it and run `dlpatch lock` again."
        ) from error
    return lock


def _entry(record: Record | None, last_found: Record) -> str:
    if not record or record.state != "found":
        return json.dumps(record.state if record else _UNUSED)
    fields: dict[str, object] = {"code": record.code} if record.code or last_found.code else {}
    if record.signatures != last_found.signatures:
        fields["signature"] = record.signatures[0] if len(record.signatures) == 1 else record.signatures
    if record.also_in != last_found.also_in:
        fields["also_in"] = record.also_in
    return (
        "{ " + ", ".join(f"{key} = {json.dumps(v, ensure_ascii=False)}" for key, v in fields.items()) + " }"
    )


def _parse(data: dict[str, Any]) -> Lock:
    bases = _bases(data)
    lock = Lock(data.pop("engine"), {version: {} for version in bases})
    for seam, table in data.items():
        entries = {Version(version): entry for version, entry in table.items()}
        if not entries or entries.keys() - bases.keys():
            raise ValueError(f"the entries of {seam} do not match its list of releases")
        # For each release: its record, and the last one that was found among it and its bases.
        states: dict[Version | None, tuple[Record | None, Record]] = {None: (None, Record("found"))}
        for version, base in bases.items():
            entry, (record, last_found) = entries.get(version), states[base]
            if isinstance(entry, dict):
                record = last_found = _found(entry, last_found, seam)
            elif entry in ("missing", "unresolved", _UNUSED):
                record = None if entry == _UNUSED else Record(entry)
            elif entry is not None:
                raise ValueError(f"{seam} has the entry {entry!r}")
            states[version] = record, last_found
            if record:
                lock.releases[version][seam] = record
    return lock


def _bases(data: dict[str, Any]) -> dict[Version, Version | None]:
    """Takes the releases out of the data, and returns the base of each, the lowest release first."""
    written, releases = data.pop("format"), data.pop("releases")
    if not releases:
        raise ValueError("it names no release")
    if written == 1:  # There, each release builds on the one before it.
        versions = sorted(set(map(Version, releases)))
        return dict(zip(versions, [None, *versions], strict=False))
    if written != FORMAT:
        raise ValueError("its format is unknown")
    if data.pop(_END, None) != {}:
        raise ValueError("it is cut short")
    bases: dict[Version, Version | None] = {}
    for release in sorted(releases, key=lambda release: Version(release["version"])):
        version, base = Version(release["version"]), Version(release["base"]) if "base" in release else None
        if (base and base not in bases) or bases.setdefault(version, base) != base:
            raise ValueError(f"the base of {version} is not one earlier release")
    return bases


def _found(entry: dict[str, Any], before: Record, seam: str) -> Record:
    written = entry.get("signature", before.signatures)
    record = replace(
        before,
        code=entry.get("code", before.code),
        signatures=(written,) if isinstance(written, str) else tuple(written),
        also_in=tuple(entry.get("also_in", before.also_in)),
    )
    if (
        not record.signatures
        or not isinstance(record.code, str)
        or entry.keys() - {"code", "signature", "also_in"}
    ):
        raise ValueError(f"{seam} has the entry {entry!r}")
    for text in record.signatures if "signature" in entry else ():
        signatures.read(text)
    return record
