"""Judges one seam, by what a baseline and a release say about it."""

from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from dlpatch.drift.compatibility import why_broken, why_unfit
from dlpatch.drift.lockfile import Record
from dlpatch.drift.seams import Dependency, Seam
from dlpatch.drift.source import signatures
from dlpatch.drift.source.reader import EXTERNAL, MODULE, VALUE, Reader, Reading
from dlpatch.packs.patch import Feature, Patch, Site

__all__ = ["REPLACED_CODE", "Finding", "Problem", "Verdict", "judge_seam", "record_of", "why_unreadable"]

Verdict = Literal["ok", "body", "signature", "moved", "missing", "unresolved"]

REPLACED_CODE = "the code that it replaces has changed"
# The `also_in` of a name that so many modules define that a move of it cannot be detected.
_EVERYWHERE = ("*",)
_MAX_ALSO_IN = 8


class Problem(NamedTuple):
    """A problem is what would break in one dependency."""

    dependency: Dependency
    text: str


@dataclass
class Finding:
    """A finding is the verdict on one seam, with what the baseline and the release say about that seam."""

    seam: Seam
    old: Record | None
    new: Reading
    verdict: Verdict = "ok"
    details: list[str] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    #: These replacements run only if their own comparison with the new original passes.
    to_compare: list[Patch] = field(default_factory=list)
    has_other_code: bool = False
    #: A patch of it would fail at import.
    is_unfit: bool = False
    moved_to: str | None = None
    diff: list[str] = field(default_factory=list)

    @property
    def is_drift(self) -> bool:
        """Tells whether `dlpatch check` fails because of this finding."""
        if self.verdict == "body":
            return bool(self.problems or self.to_compare)
        return self.verdict in ("signature", "moved", "missing")

    @property
    def features(self) -> list[Feature | None]:
        """Returns the features that this finding refuses. None stands for the engine itself."""
        return list(dict.fromkeys(f for problem in self.problems for f in problem.dependency.features))

    @property
    def sites(self) -> list[Site]:
        """Returns the places in the pack that break, or else all that depend on the seam."""
        dependencies = [problem.dependency for problem in self.problems] or self.seam.dependencies
        return list(dict.fromkeys(dependency.site for dependency in dependencies))

    @property
    def reasons(self) -> list[str]:
        return list(dict.fromkeys([*self.details, *(problem.text for problem in self.problems)]))

    def refuse(self, text: str, dependencies: list[Dependency] | None = None) -> None:
        """Adds a problem for each of the dependencies, by default for all that have no fallback."""
        if dependencies is None:
            with_role = [each for each in self.seam.dependencies if each.role] or self.seam.dependencies
            dependencies = [each for each in with_role if not each.has_fallback]
        self.problems += [Problem(dependency, text) for dependency in dependencies]


def record_of(seam: Seam, reader: Reader, with_code: bool = True) -> Record:
    """Returns what a lock says about the seam in this release."""
    reading = reader.read(seam.name)
    if reading.state != "found" or (reading.only_on_instances and "added" in seam.roles):
        return Record("missing" if reading.state == "found" else reading.state)
    if seam.is_member and not seam.is_declared:
        return Record("found", _signatures(seam, reading))
    also_in = () if reading.signatures in ((MODULE,), (EXTERNAL,)) else reader.modules_defining(seam.name)
    code = reader.code(seam.name) if with_code and not seam.is_member else ""
    return Record(
        "found", _signatures(seam, reading), code, also_in if len(also_in) <= _MAX_ALSO_IN else _EVERYWHERE
    )


def why_unreadable(seam: Seam, reading: Reading) -> str | None:
    """Returns the reason why a seam cannot be judged from its source, or None if it can."""
    if reading.state == "unresolved":
        return reading.reason if reading.is_fault or "added" not in seam.roles else None
    if "added" in seam.roles:
        return None
    if reading.signatures == (EXTERNAL,) and seam.roles & {"wrapped", "replaced", "watched"}:
        return f"it is {reading.place}, which is not part of this release"
    if reading.signatures == (VALUE,) and reading.is_computed and seam.roles & {"wrapped", "replaced"}:
        return "it is made at run time, so its signature is not in the source"
    return None


def judge_seam(seam: Seam, old: Record | None, reader: Reader) -> Finding:
    """Compares a seam with its record. Without one, it judges what the release alone can tell."""
    new = reader.read(seam.name)
    finding = Finding(seam, old, new)
    was_found = old is not None and old.state == "found"
    if "added" in seam.roles and not new.is_fault:
        if new.state == "found" and not new.only_on_instances:
            finding.verdict = "signature"
            finding.refuse(
                "the engine now defines this name", [d for d in seam.dependencies if d.role == "added"]
            )
    elif new.state == "missing" or (new.maybe_inherited and was_found):
        _look_for_move(finding, reader)
        finding.refuse(f"it is {'elsewhere' if finding.moved_to else 'gone'}")
    elif reason := why_unreadable(seam, new):
        finding.verdict, finding.details = "unresolved", [reason]
        if new.is_fault or (old and was_found and _was_readable(seam, old, reader)):
            finding.refuse("it cannot be checked")
    else:
        if old and was_found:
            _compare(finding, old, reader)
        _check_patches(finding, reader)
    return finding


def _was_readable(seam: Seam, old: Record, reader: Reader) -> bool:
    """Tells whether the lock knew more about a seam than the release can tell now."""
    new = reader.read(seam.name)
    return new.state != "found" or (old.signatures, old.code) != (new.signatures, reader.code(seam.name))


def _signatures(seam: Seam, reading: Reading) -> tuple[str, ...]:
    """Returns the signatures that count.

    Code that only reads a member cannot tell a property from a field.
    """
    is_read = seam.is_member and ("property" in reading.traits or reading.signatures == (EXTERNAL,))
    return (VALUE,) if is_read else reading.signatures


def _compare(finding: Finding, old: Record, reader: Reader) -> None:
    seam, new = finding.seam, finding.new
    replacing = [d for d in seam.dependencies if d.replaces or d.role == "watched"]
    has_code = not seam.is_member and (old.code or replacing)
    finding.has_other_code = bool(has_code) and old.code != reader.code(seam.name)
    now = _signatures(seam, new)
    if old.signatures != now and not (seam.is_member and old.signatures == new.signatures):
        finding.verdict = "signature"
        if len(old.signatures) == len(now) == 1:
            finding.details = signatures.explain(old.signatures[0], now[0])
        for dependency in seam.dependencies:
            if reason := why_broken(seam, dependency, old.signatures, replace(new, signatures=now)):
                finding.refuse(reason, [dependency])
    elif finding.has_other_code:
        finding.verdict = "body"
    if finding.has_other_code or signatures.have_other_defaults(old.signatures, now):
        for dependency in replacing:
            if dependency.patch and dependency.patch.compare:
                finding.to_compare.append(dependency.patch)
            elif dependency.role != "watched":
                finding.refuse(REPLACED_CODE, [dependency])
            elif finding.has_other_code:
                finding.refuse("its code has changed", [dependency])


def _check_patches(finding: Finding, reader: Reader) -> None:
    """Adds the patches that cannot be applied, whether or not they could be in the baseline."""
    known = {problem.dependency for problem in finding.problems}
    for dependency in finding.seam.dependencies:
        if reason := why_unfit(finding.seam, dependency, reader):
            finding.verdict, finding.is_unfit = "signature", True
            if dependency not in known:
                finding.refuse(reason, [dependency])


def _look_for_move(finding: Finding, reader: Reader) -> None:
    finding.verdict = "missing"
    old, name = finding.old, finding.seam.name
    if not old or old.state != "found" or old.also_in == _EVERYWHERE or ":" not in name:
        return
    if finding.seam.is_member and not finding.seam.is_declared:
        return
    modules = reader.modules_defining(name)
    new_modules = [module for module in modules if module not in old.also_in]
    if len(new_modules) == 1:
        finding.verdict = "moved"
        finding.moved_to = f"{new_modules[0]}:{name.partition(':')[2]}"
        finding.details = [f"it moved to {finding.moved_to}"]
    elif modules:
        finding.details = [f"the same name is defined in {', '.join(modules[:8])}"]
