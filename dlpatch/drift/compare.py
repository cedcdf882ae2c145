"""Gives each seam of a release a verdict, by comparing it with its baseline in the lock."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Literal

from packaging.version import Version

from dlpatch.drift.compatibility import incompatibilities
from dlpatch.drift.dependencies import DECLARED, Dependency, PackDependencies, Seam
from dlpatch.drift.lockfile import Lock, Record
from dlpatch.drift.source import signatures
from dlpatch.drift.source.reader import EXTERNAL, MODULE, VALUE, Reader, Reading
from dlpatch.packs.patch import Patch

__all__ = ["EVERYWHERE", "Finding", "Verdict", "compare", "seam_name", "why_unreadable"]

Verdict = Literal["ok", "body", "signature", "moved", "missing", "unresolved"]

#: The `also_in` of a name that so many modules define that a move of it cannot be detected.
EVERYWHERE = ("*",)


@dataclass
class Finding:
    """A finding is the verdict on one seam, with what the lock and the release say about that seam."""

    seam: Seam
    old: Record | None
    new: Reading
    verdict: Verdict = "ok"
    details: list[str] = field(default_factory=list)
    incompatibilities: list[str] = field(default_factory=list)
    moved_to: str | None = None
    diff: list[str] = field(default_factory=list)

    @property
    def is_drift(self) -> bool:
        """Tells whether `dlpatch check` fails because of this finding."""
        if self.verdict == "body":
            return not self.seam.roles.isdisjoint({"replaced", "built", "overridden", "watched"})
        return self.verdict in ("signature", "moved", "missing")

    @property
    def is_refused(self) -> bool:
        """Tells whether this finding keeps the engine from starting."""
        if self.verdict in ("body", "signature"):
            code_changed = self.old is not None and self.old.code != self.new.code
            return bool(self.incompatibilities) or (code_changed and "watched" in self.seam.roles)
        return self.verdict in ("moved", "missing")

    @property
    def remove_when(self) -> dict[str, str]:
        """Maps each patch whose target is the seam to its `remove_when`, if it states one."""
        patches = [found.patch for found in self.seam.dependencies if found.patch and found.role in DECLARED]
        return dict(sorted((patch.id, patch.remove_when) for patch in patches if patch.remove_when))

    def used_by(self, pack: str) -> str:
        """Says how the seam is used and by which patches, such as "wrapped by acme.double"."""
        return f"{' and '.join(sorted(self.seam.roles))} by {', '.join(self.patches(pack))}"

    def patches(self, pack: str) -> list[str]:
        """Returns the ids of the patches that depend on the seam. The pack's name stands for other code."""
        return sorted(
            {dependency.patch.id if dependency.patch else pack for dependency in self.seam.dependencies}
        )


def compare(
    dependencies: PackDependencies,
    lock: Lock,
    reader: Reader,
    version: Version,
    patches: Collection[Patch] | None = None,
) -> list[Finding]:
    """Returns a finding for each seam of the patches, by default of those that the version selects."""
    baseline = lock.releases[lock.baseline(version)]
    # A patch whose range begins after the baseline is compared with the first release locked with it.
    later: dict[str, Record] = {}
    for locked in sorted((locked for locked in lock.releases if locked > version), reverse=True):
        later |= lock.releases[locked]

    def choose(dependency: Dependency) -> str | None:
        if dependency.role in DECLARED:
            return dependency.names[0]
        here = seam_name(dependency, reader)
        for name in dependency.names:
            if name in baseline and (name == here or baseline[name].signatures != (MODULE,)):
                # The baseline ran without this name, so only code for other releases imports it.
                return name if baseline[name].state != "missing" else None
        patch_is_new = dependency.patch and not dependency.patch.condition.admits(lock.baseline(version))
        return here if here not in later or patch_is_new else None

    seams = dependencies.seams(version, choose, patches)
    return [_judge(seam, baseline.get(seam.name) or later.get(seam.name), reader) for seam in seams]


def seam_name(dependency: Dependency, reader: Reader) -> str | None:
    """Returns the seam of a dependency in one release, or None for a method that overrides nothing there."""
    if dependency.role == "overridden":
        return dependency.names[0] if reader.read(dependency.names[0]).state == "found" else None
    names = (name for name in dependency.names if reader.read(name).place != name.replace(":", "."))
    return next(names, dependency.names[-1])


def why_unreadable(seam: Seam, reading: Reading) -> str | None:
    """Returns the reason why a seam cannot be judged from its source, or None if it can."""
    if "added" in seam.roles:
        return None
    if reading.state == "unresolved":
        return reading.reason
    if reading.signatures == (EXTERNAL,) and seam.roles & {"wrapped", "replaced", "watched"}:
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
            finding.incompatibilities = ["the engine now defines this name, which the pack adds"]
    elif (new.state == "missing" and (old or seam.roles & DECLARED)) or (new.maybe_inherited and was_found):
        _look_for_move(finding, reader)
    elif reason := why_unreadable(seam, new):
        finding.verdict, finding.details = "unresolved", [reason]
    elif old is None or not was_found:
        finding.verdict = "unresolved"
        finding.details = ["the lock has nothing to compare it with; lock a release that you tested with it"]
    elif old.signatures != new.signatures:
        finding.verdict = "signature"
        finding.incompatibilities = incompatibilities(seam, old.signatures, new.signatures)
        if len(old.signatures) == len(new.signatures) == 1:
            finding.details = signatures.explain(old.signatures[0], new.signatures[0])
    elif old.code != new.code:
        finding.verdict = "body"
    return finding


def _look_for_move(finding: Finding, reader: Reader) -> None:
    finding.verdict = "missing"
    if not finding.old or finding.old.state != "found" or finding.old.also_in == EVERYWHERE:
        return
    modules = reader.modules_defining(finding.seam.name)
    new_modules = [module for module in modules if module not in finding.old.also_in]
    if len(new_modules) == 1:
        finding.verdict = "moved"
        finding.moved_to = f"{new_modules[0]}:{finding.seam.name.partition(':')[2]}"
        finding.details = [f"it moved to {finding.moved_to}"]
    elif modules:
        finding.details = [f"the same name is defined in {', '.join(modules[:8])}"]
