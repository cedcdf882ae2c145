"""Compares the installed engine with a pack's lock, and words the result for the user who starts it."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from dlpatch.base.cache_dir import Stamp, digest, stamp
from dlpatch.base.versions import release
from dlpatch.drift.annotations import shown
from dlpatch.drift.compare import Comparison, compare
from dlpatch.drift.dependencies import PackDependencies
from dlpatch.drift.findings import Finding
from dlpatch.drift.lockfile import Lock, lock_path, read_lock
from dlpatch.drift.source.files import FolderFiles, has_package
from dlpatch.drift.source.own_code import own_code_stamps
from dlpatch.drift.source.reader import Reader
from dlpatch.drift.source.syntax import reading_trees
from dlpatch.drift.start.judgement import Judgement, RefusedFeature
from dlpatch.errors import LockError, SourceError
from dlpatch.packs.pack import Pack
from dlpatch.packs.patch import Patch
from dlpatch.packs.registry import is_adapter
from dlpatch.releases.catalogue import load_matrix

__all__ = ["judge_installed"]

_MAX_SEAMS_IN_WARNING = 5
_MAX_SEAMS_IN_REFUSAL = 12
_FORCE = "set DLPATCH_FORCE=1 to run it anyway"


def judge_installed(
    pack: Pack, patches: Sequence[Patch], version: str, roots: list[Path]
) -> tuple[Judgement, dict[str, Stamp]]:
    """Returns the judgement, and the stamps of every file that it depends on.

    There are no stamps if the check could not finish, because the next one may.
    """
    stamps = own_code_stamps() | {str(lock_path(pack)): stamp(str(lock_path(pack)))}
    files, installed = FolderFiles(roots), release(version)
    try:
        with reading_trees():
            lock, dependencies = read_lock(pack), PackDependencies(pack)
            if not has_package(files, pack.engine):
                raise SourceError("Its source is not installed.")
            comparison = compare(dependencies, lock, Reader(files, pack.engine), installed, patches)
    except LockError as error:
        return Judgement(str(error)), {}
    except SourceError as error:
        problem = f"{pack.engine} {installed} cannot be checked against the lock of pack {pack.name}."
        return Judgement(f"{problem} {error} Correct that, or {_FORCE}."), {}
    stamps |= dependencies.code.files.stamps | files.stamps
    command = f"`dlpatch check {roots[0] / pack.engine} --pack {pack.module}`"
    if refusal := _refusal(comparison, lock, command):
        return Judgement(refusal), {} if any(each.new.is_fault for each in comparison.findings) else stamps
    to_compare = [(p.id, str(p.target), digest(p.id, str(p.target), stamps)) for p in comparison.to_compare]
    features = list(_refused_features(comparison, patches, command))
    return Judgement(None, _warning(comparison, command), features, to_compare), stamps


def _refusal(comparison: Comparison, lock: Lock, command: str) -> str | None:
    pack = comparison.dependencies.pack
    findings = [each for each in comparison.findings if each.problems] if comparison.is_refused else []
    problems = [_problem(comparison, finding) for finding in findings] or _kept_out(comparison)
    if not problems:
        return None
    if len(problems) > _MAX_SEAMS_IN_REFUSAL:
        problems[_MAX_SEAMS_IN_REFUSAL:] = [f"and {len(problems) - _MAX_SEAMS_IN_REFUSAL} more seams"]
    # Forcing is no help for a patch that cannot be applied.
    failing = [
        p.dependency.patch for f in findings if f.is_unfit or f.new.state == "missing" for p in f.problems
    ]
    ids = ",".join(sorted({patch.id for patch in failing if patch}))
    lines = [
        f"{pack.engine} {comparison.version} does not fit pack {pack.name}, "
        f"which expected the code of {comparison.baseline}:",
        *(f"  {problem}" for problem in problems),
        f"Install a locked release ({', '.join(map(str, sorted(lock.releases)))}), see the whole report with "
        f"{command}, or "
        f"{f'set DLPATCH_DISABLE={ids} to run without what cannot be applied' if ids else _FORCE}.",
    ]
    if is_adapter(pack):
        lines.append(f"DLPATCH_VENDOR=none runs {pack.engine} without this pack.")
    return "\n".join(lines)


def _refused_features(
    comparison: Comparison, patches: Sequence[Patch], command: str
) -> Iterator[RefusedFeature]:
    pack, reach = comparison.dependencies.pack, comparison.dependencies.reach
    for feature, entries in comparison.refused_features.items():
        problems = [_problem(comparison, each) for each in comparison.findings if feature in each.features]
        refusal = (
            f"{pack.engine} {comparison.version} runs without {feature.name}, for which pack {pack.name} "
            f"expected the code of {comparison.baseline}. {'. '.join(problems[:_MAX_SEAMS_IN_WARNING])}. "
            f"To use it, install a locked release. {command} shows the whole report."
        )
        own = [f"{patch.id} {patch.target}" for patch in patches if reach.feature_of(patch) is feature]
        yield RefusedFeature(feature.name, refusal, entries, own)


def _warning(comparison: Comparison, command: str) -> str | None:
    pack, installed, baseline = comparison.dependencies.pack, comparison.version, comparison.baseline
    changed = [f"{each.seam.name} ({each.verdict})" for each in comparison.findings if each.verdict != "ok"]
    if changed:
        names = ", ".join(changed[:_MAX_SEAMS_IN_WARNING])
        if len(changed) > _MAX_SEAMS_IN_WARNING:
            names += f" and {len(changed) - _MAX_SEAMS_IN_WARNING} more"
        return (
            f"{pack.engine} {installed} runs untested. Pack {pack.name} was locked with {baseline}, and "
            f"these seams differ from it or cannot be read: {names}. Run {command} for the details."
        )
    if installed != baseline:
        return (
            f"{pack.engine} {installed} runs untested. It is not in the lock of pack {pack.name}, "
            f"but its seams are those of {baseline}."
        )
    return None


def _problem(comparison: Comparison, finding: Finding) -> str:
    where = f"{comparison.used_by(finding)}) at {shown(finding.sites[0])}"
    return "; ".join([f"{finding.seam.name}: {finding.verdict} ({where}", *finding.reasons[:4]])


def _kept_out(comparison: Comparison) -> list[str]:
    pack = comparison.dependencies.pack
    engine = load_matrix().engines.get(pack.engine)
    if not engine or not is_adapter(pack):
        return []
    return [f"{seam} keeps this release out" for seam in engine.kept_out.get(str(comparison.version), ())]
