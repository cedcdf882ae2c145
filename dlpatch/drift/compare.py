"""The verdict on each seam of a release, against its baseline in the lock."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Literal

from packaging.version import Version

from dlpatch.drift.compatibility import misfits
from dlpatch.drift.dependencies import DECLARED, Lean, Leans, Seam
from dlpatch.drift.lockfile import Lock, Record
from dlpatch.drift.source import signatures
from dlpatch.drift.source.reader import MODULE, OUTSIDE, VALUE, Reader, Reading
from dlpatch.packs.patch import Patch

Verdict = Literal["ok", "body", "signature", "moved", "missing", "unresolved"]

#: In a lock, for a name so common that no move of it could be told.
EVERYWHERE = ("*",)


@dataclass
class Finding:
    seam: Seam
    old: Record | None
    new: Reading
    verdict: Verdict = "ok"
    details: list[str] = field(default_factory=list)
    misfits: list[str] = field(default_factory=list)
    moved_to: str | None = None
    diff: list[str] = field(default_factory=list)

    @property
    def is_drift(self) -> bool:
        """Whether `check` fails on it."""
        if self.verdict == "body":
            return not self.seam.roles.isdisjoint({"replaced", "built", "overridden", "watched"})
        return self.verdict in ("signature", "moved", "missing")

    @property
    def is_refused(self) -> bool:
        """Whether the engine may not start with it."""
        if self.verdict in ("body", "signature"):
            recoded = self.old is not None and self.old.code != self.new.code
            return bool(self.misfits) or (recoded and "watched" in self.seam.roles)
        return self.verdict in ("moved", "missing")

    def patches(self, pack: str) -> list[str]:
        """The ids that lean on the seam; the pack's name stands for what no single patch owns."""
        return sorted({lean.patch.id if lean.patch else pack for lean in self.seam.leans})


def compare(
    leans: Leans, lock: Lock, reader: Reader, version: Version, patches: Collection[Patch] | None = None
) -> list[Finding]:
    """One finding for each seam of the patches given, by default those that the version selects."""
    baseline = lock.releases[lock.baseline(version)]
    # A patch whose range begins after the baseline is compared with the first release locked with it.
    later: dict[str, Record] = {}
    for locked in sorted((locked for locked in lock.releases if locked > version), reverse=True):
        later |= lock.releases[locked]

    def choose(lean: Lean) -> str | None:
        if lean.role in DECLARED:
            return lean.names[0]
        here = seam_name(lean, reader)
        for name in lean.names:
            if name in baseline and (name == here or baseline[name].signatures != (MODULE,)):
                # What the baseline ran without is code for other releases.
                return name if baseline[name].state != "missing" else None
        patch_is_new = lean.patch and not lean.patch.condition.admits(lock.baseline(version))
        return here if here not in later or patch_is_new else None

    seams = leans.seams(version, choose, patches)
    return [_judge(seam, baseline.get(seam.name) or later.get(seam.name), reader) for seam in seams]


def seam_name(lean: Lean, reader: Reader) -> str | None:
    """The seam that a lean has in a release. None for a method that overrides nothing there."""
    if lean.role == "overridden":
        return lean.names[0] if reader.read(lean.names[0]).state == "found" else None
    names = (name for name in lean.names if reader.read(name).place != name.replace(":", "."))
    return next(names, lean.names[-1])


def unreadable(seam: Seam, reading: Reading) -> str | None:
    """Why a seam cannot be judged from source, if it cannot."""
    if "added" in seam.roles:
        return None
    if reading.state == "unresolved":
        return reading.reason
    if reading.signatures == (OUTSIDE,) and seam.roles & {"wrapped", "replaced", "watched"}:
        return f"it is {reading.place}, which is not part of this release"
    if reading.signatures == (VALUE,) and reading.is_computed and seam.roles & {"wrapped", "replaced"}:
        return "it is made at run time, so its signature is not in the source"
    return None


def _judge(seam: Seam, old: Record | None, reader: Reader) -> Finding:
    new = reader.read(seam.name)
    finding = Finding(seam, old, new)
    was_found = old is not None and old.state == "found"
    if "added" in seam.roles:
        if new.state == "found":
            finding.verdict = "signature"
            finding.misfits = ["the engine now defines this name, which the pack adds"]
    elif (new.state == "missing" and (old or seam.roles & DECLARED)) or (new.maybe_inherited and was_found):
        _look_elsewhere(finding, reader)
    elif reason := unreadable(seam, new):
        finding.verdict, finding.details = "unresolved", [reason]
    elif old is None or not was_found:
        finding.verdict = "unresolved"
        finding.details = ["the lock has nothing to compare it with; lock a release that you tested with it"]
    elif old.signatures != new.signatures:
        finding.verdict = "signature"
        finding.misfits = misfits(seam, old.signatures, new.signatures)
        if len(old.signatures) == len(new.signatures) == 1:
            finding.details = signatures.explain(old.signatures[0], new.signatures[0])
    elif old.code != new.code:
        finding.verdict = "body"
    return finding


def _look_elsewhere(finding: Finding, reader: Reader) -> None:
    finding.verdict = "missing"
    if not finding.old or finding.old.state != "found" or finding.old.also_in == EVERYWHERE:
        return
    modules = reader.namesakes(finding.seam.name)
    new_homes = [module for module in modules if module not in finding.old.also_in]
    if len(new_homes) == 1:
        finding.verdict = "moved"
        finding.moved_to = f"{new_homes[0]}:{finding.seam.name.partition(':')[2]}"
        finding.details = [f"it moved to {finding.moved_to}"]
    elif modules:
        finding.details = [f"the same name is defined in {', '.join(modules[:8])}"]
