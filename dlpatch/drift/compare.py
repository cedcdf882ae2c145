"""Compares all seams of a pack in one release with their baseline in the lock."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace

from packaging.version import Version

from dlpatch.drift.dependencies import PackDependencies, Seams
from dlpatch.drift.findings import Finding, judge_seam
from dlpatch.drift.lockfile import Lock, Record
from dlpatch.drift.seams import Dependency, Seam
from dlpatch.drift.source.reader import Reader
from dlpatch.packs.patch import Feature, Patch, Target

__all__ = ["Comparison", "compare", "entry_points", "unimplemented"]

_CLEAN, _DRIFT, _UNCHECKED = 0, 1, 2
_MAX_IDS = 4
_NOT_LOCKED = "the lock has nothing to compare it with; lock a release that you tested with it"


@dataclass
class Comparison:
    """A comparison holds the findings for one release against the lock of one pack."""

    dependencies: PackDependencies
    version: Version
    baseline: Version
    findings: list[Finding] = field(default_factory=list)
    #: How many of the seams the lock has no record of, and needs none to pass.
    unrecorded: int = 0
    #: Each refused feature, with the functions that are to raise its refusal.
    refused_features: dict[Feature, list[str]] = field(default_factory=dict)
    is_refused: bool = False

    @property
    def exit_code(self) -> int:
        if any(finding.verdict == "unresolved" for finding in self.findings):
            return _UNCHECKED
        return _DRIFT if any(finding.is_drift for finding in self.findings) else _CLEAN

    @property
    def to_compare(self) -> list[Patch]:
        """Returns the patches whose own comparisons decide whether the release runs."""
        patches = (patch for finding in self.findings for patch in finding.to_compare)
        return [
            patch
            for patch in patches
            if self.dependencies.reach.feature_of(patch) not in self.refused_features
        ]

    def used_by(self, finding: Finding) -> str:
        """Says how a seam is used and by which patches, such as "wrapped by acme.double"."""
        ids = self.patch_ids(
            [problem.dependency for problem in finding.problems] or finding.seam.dependencies
        )
        more = f" and {len(ids) - _MAX_IDS} more" if len(ids) > _MAX_IDS else ""
        return f"{' and '.join(sorted(finding.seam.roles))} by {', '.join(ids[:_MAX_IDS])}{more}"

    def patch_ids(self, dependencies: list[Dependency]) -> list[str]:
        """Returns the ids of the patches with these dependencies. The pack's name stands for other code."""
        by_unit = {(d.usage.module, d.usage.unit) if d.usage else d: d for d in dependencies}
        owners = [self.dependencies.owners(dependency) for dependency in by_unit.values()]
        ids = [{patch.id for patch in patches if patch.condition.admits(self.version)} for patches in owners]
        return sorted({name for names in ids for name in names or {self.dependencies.pack.name}})


def compare(
    dependencies: PackDependencies,
    lock: Lock,
    reader: Reader,
    version: Version,
    patches: Collection[Patch] | None = None,
) -> Comparison:
    """Judges each seam of the patches, by default of those that the version selects."""
    comparison = Comparison(dependencies, version, lock.baseline(version))
    seams = dependencies.seams(version, reader, patches)
    is_whole = patches is None or all(
        patch in patches for patch in dependencies.pack.patches if patch.condition.admits(version)
    )
    baseline = _Baseline(lock, version, seams, seams if is_whole else dependencies.seams(version, reader))
    for seam in (*seams.by_name.values(), *baseline.untyped_members(), *baseline.lost_overrides()):
        if finding := _judge(seam, baseline, reader):
            comparison.findings.append(finding)
            comparison.unrecorded += finding.old is None and finding.verdict == "ok"
    for seam in unimplemented(seams, reader) if version not in lock.releases else ():
        if seam.name not in baseline.records:
            finding = Finding(
                seam, None, reader.read(seam.name), "signature", ["it is a new abstract method"]
            )
            finding.refuse("the subclass does not define it")
            comparison.findings.append(finding)
    for feature in dict.fromkeys(feature for finding in comparison.findings for feature in finding.features):
        if feature and (entries := entry_points(feature, reader)) is not None:
            comparison.refused_features[feature] = entries
        else:
            comparison.is_refused = True
    return comparison


def unimplemented(seams: Seams, reader: Reader) -> Iterator[Seam]:
    """Yields each abstract method that a subclass leaves out."""
    for base, subclasses in seams.subclasses.items():
        for method in reader.abstract_methods(base):
            if lacking := [each for each in subclasses if each.usage and method not in each.usage.defines]:
                yield Seam(f"{base}.{method}", [replace(each, role="used") for each in lacking])


def entry_points(feature: Feature, reader: Reader) -> list[str] | None:
    """Returns the functions by which a feature is used, or None if one is not where it was declared."""
    found = []
    for entry in feature.entries:
        reading = reader.read(str(entry))
        if reading.state != "found":
            return None
        if not entry.path:
            found += [
                f"{cls.seam}.__init__"
                for cls in reader.classes_in(entry.module)
                if reader.has_own(cls, "__init__")
            ]
        else:
            is_class = reading.signatures[0].startswith("class")
            found.append(str(Target(entry.module, f"{entry.path}.__init__") if is_class else entry))
    return found


class _Baseline:
    """Finds the record that a seam is compared with."""

    def __init__(self, lock: Lock, version: Version, seams: Seams, all_seams: Seams) -> None:
        """`all_seams` also has those of the patches that are switched off."""
        self._seams = seams
        self.is_locked = version in lock.releases
        self.version = lock.baseline(version)
        self.records = lock.releases[self.version]
        # A patch whose range begins after the baseline is compared with the first release locked with it.
        self.later: dict[str, Record] = {}
        for locked in sorted((locked for locked in lock.releases if locked > version), reverse=True):
            self.later |= lock.releases[locked]
        # The name of a member changes with the class that the release's annotations lead to.
        self._left_over = defaultdict(list)
        for name, record in self.records.items():
            if name not in all_seams.by_name and record.state == "found" and "." in name.partition(":")[2]:
                self._left_over[name.rpartition(".")[2]].append(name)

    def former_record(self, member: Seam) -> Record | None:
        """Returns the record that a member had under another class or module."""
        names = self._left_over.get(member.last_name, [])
        same_class = [name for name in names if name.endswith(member.name.partition(":")[2])]
        return next((self.records[name] for name in same_class or names), None)

    def untyped_members(self) -> Iterator[Seam]:
        """Yields the baseline's members whose objects have no known type in this release."""
        found = {seam.last_name for seam in self._seams.by_name.values() if seam.name not in self.records}
        for attribute, dependencies in self._seams.untyped.items():
            for name in self._left_over.get(attribute, ()) if attribute not in found else ():
                if not self.records[name].code:
                    yield Seam(name, [replace(each, role="used") for each in dependencies])

    def lost_overrides(self) -> Iterator[Seam]:
        """Yields what a subclass overrode in the baseline, and its base class no longer has."""
        for base, subclasses in self._seams.subclasses.items():
            holders = defaultdict(list)
            for each in subclasses:
                for name in each.usage.defines if each.usage else ():
                    holders[name].append(replace(each, role="overridden"))
            for name, dependencies in holders.items():
                if (seam := f"{base}.{name}") in self._left_over.get(name, ()):
                    yield Seam(seam, dependencies)


def _judge(seam: Seam, baseline: _Baseline, reader: Reader) -> Finding | None:
    """Returns the finding on a seam, or None if the seam does not count in this release."""
    old, new = baseline.records.get(seam.name), reader.read(seam.name)
    is_required = any(dependency.is_required for dependency in seam.dependencies) or "added" in seam.roles
    if old is None and seam.is_member and not seam.is_declared:
        old = baseline.former_record(seam)
    if old is None and is_required:
        old = baseline.later.get(seam.name)
    if new.state != "found" and not is_required and not new.is_fault:
        # The baseline ran without this name, so only code for other releases uses it.
        if old.state == "missing" if old else seam.name in baseline.later:
            return None
        if old is None:
            return _judge_unrecorded_absence(seam, baseline, reader)
    finding = judge_seam(seam, old, reader)
    if finding.verdict == "ok" and (old is None or old.state != "found") and "added" not in seam.roles:
        replacing = [each for each in seam.dependencies if each.replaces or each.role == "watched"]
        if replacing or any(each.is_required and not each.usage for each in seam.dependencies):
            finding.verdict, finding.details = "unresolved", [_NOT_LOCKED]
            # An override of a method that a tested release has is as it was tested.
            finding.refuse(
                "it cannot be checked", [d for d in replacing if not (d.usage and baseline.is_locked)]
            )
    return finding


def _judge_unrecorded_absence(seam: Seam, baseline: _Baseline, reader: Reader) -> Finding | None:
    """Judges a name that neither the lock nor the release has, so that the pack is newer than its lock."""
    needed = [
        each for each in seam.dependencies if each.usage and not each.has_fallback and not each.usage.sets
    ]
    if reader.read(seam.name).state != "missing" or len(needed) < len(seam.dependencies):
        return None
    if any(each.usage and each.usage.runs for each in needed):
        return judge_seam(seam, None, reader)
    return (
        None
        if baseline.is_locked
        else Finding(seam, None, reader.read(seam.name), "unresolved", [_NOT_LOCKED])
    )
