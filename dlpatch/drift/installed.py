"""Compares the installed engine with a pack's lock, and words the result for the user who starts it."""

from collections.abc import Sequence
from pathlib import Path

from packaging.version import Version

from dlpatch.base.cache_dir import Stamp, stamp
from dlpatch.base.versions import release
from dlpatch.drift.compare import Finding, compare
from dlpatch.drift.dependencies import PackDependencies
from dlpatch.drift.lockfile import Lock, lock_path, read_lock
from dlpatch.drift.source.files import FolderFiles, has_package
from dlpatch.drift.source.own_code import own_code_stamps
from dlpatch.drift.source.reader import Reader
from dlpatch.drift.source.syntax import gc_paused
from dlpatch.errors import LockError, SourceError
from dlpatch.packs.pack import Pack
from dlpatch.packs.patch import Patch
from dlpatch.packs.registry import is_adapter
from dlpatch.releases.catalogue import load_matrix

__all__ = ["judge_installed"]

_MAX_SEAMS_IN_WARNING = 5
_MAX_SEAMS_IN_REFUSAL = 12


@gc_paused()
def judge_installed(
    pack: Pack, patches: Sequence[Patch], version: str, roots: list[Path]
) -> tuple[str | None, str | None, dict[str, Stamp]]:
    """Returns the refusal, the warning, and the stamps of every file that they depend on."""
    stamps = own_code_stamps() | {str(lock_path(pack)): stamp(str(lock_path(pack)))}
    files, installed = FolderFiles(roots), release(version)
    refusal = warning = None
    try:
        lock, dependencies = read_lock(pack), PackDependencies(pack)
        stamps |= dependencies.code.files.stamps
        if not has_package(files, pack.engine):
            raise SourceError("Its source is not installed.")
        findings = compare(dependencies, lock, Reader(files, pack.engine), installed, patches)
    except LockError as error:
        refusal = str(error)
    except SourceError as error:
        warning = f"{pack.engine} {installed} cannot be checked against the lock of pack {pack.name}. {error}"
    else:
        command = f"`dlpatch check {roots[0] / pack.engine} --pack {pack.module}`"
        refusal = _refusal(pack, lock, installed, findings, command)
        if not refusal:
            warning = _warning(pack, lock, installed, findings, command)
    return refusal, warning, stamps | files.stamps


def _refusal(pack: Pack, lock: Lock, installed: Version, findings: list[Finding], command: str) -> str | None:
    problems = [_problem(finding, pack) for finding in findings if finding.is_refused]
    problems = problems or _kept_out(pack, installed)
    if not problems:
        return None
    if len(problems) > _MAX_SEAMS_IN_REFUSAL:
        problems[_MAX_SEAMS_IN_REFUSAL:] = [f"and {len(problems) - _MAX_SEAMS_IN_REFUSAL} more seams"]
    lines = [
        f"{pack.engine} {installed} does not fit pack {pack.name}, "
        f"which expected the code of {lock.baseline(installed)}:",
        *(f"  {problem}" for problem in problems),
        f"Install a locked release ({', '.join(map(str, sorted(lock.releases)))}), see the whole "
        f"report with {command}, or set DLPATCH_FORCE=1 to run it anyway.",
    ]
    if is_adapter(pack):
        lines.append(f"DLPATCH_VENDOR=none runs {pack.engine} without this pack.")
    return "\n".join(lines)


def _warning(pack: Pack, lock: Lock, installed: Version, findings: list[Finding], command: str) -> str | None:
    baseline = lock.baseline(installed)
    changed = [f"{finding.seam.name} ({finding.verdict})" for finding in findings if finding.verdict != "ok"]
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


def _problem(finding: Finding, pack: Pack) -> str:
    reasons = [*finding.details, *finding.incompatibilities]
    if not reasons and finding.verdict != "missing":
        reasons = ["its code changed"]
    return "; ".join([f"{finding.seam.name}: {finding.verdict} ({finding.used_by(pack.name)})", *reasons])


def _kept_out(pack: Pack, version: Version) -> list[str]:
    engine = load_matrix().engines.get(pack.engine)
    if not engine or not is_adapter(pack):
        return []
    return [f"{seam} keeps this release out" for seam in engine.kept_out.get(str(version), ())]
