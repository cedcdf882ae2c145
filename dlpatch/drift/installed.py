"""Judging the installed engine by its seams, and wording the result for whoever starts it."""

from collections.abc import Sequence
from pathlib import Path

from packaging.version import Version

from dlpatch.base.cache_dir import Stamp, stamp
from dlpatch.base.versions import release
from dlpatch.drift.compare import Finding, compare
from dlpatch.drift.dependencies import Leans
from dlpatch.drift.lockfile import lock_path, read_lock
from dlpatch.drift.source.files import FolderFiles, has_package
from dlpatch.drift.source.reader import Reader
from dlpatch.drift.source.syntax import holding_trees
from dlpatch.errors import LockError, SourceError
from dlpatch.packs.pack import Pack
from dlpatch.packs.patch import Patch
from dlpatch.packs.registry import is_adapter
from dlpatch.releases.catalogue import DATA_FILE, load_matrix

_MOST_NAMED = 5
_MOST_LINES = 12


@holding_trees()
def judge_installed(
    pack: Pack, patches: Sequence[Patch], version: str, roots: list[Path]
) -> tuple[str | None, str | None, dict[str, Stamp]]:
    """The refusal, the warning, and the stamps of the files that they rest on."""
    own_files = (lock_path(pack), DATA_FILE, *Path(__file__).parent.rglob("*.py"))
    stamps = {str(file): stamp(str(file)) for file in own_files}
    files, installed = FolderFiles(roots), release(version)
    subject = f"{pack.engine} {installed}"
    refusal = warning = None
    try:
        lock, leans = read_lock(pack), Leans(pack)
        stamps |= leans.code.files.stamps
        if not has_package(files, pack.engine):
            raise SourceError("its source is not installed")
        findings = compare(leans, lock, Reader(files, pack.engine), installed, patches)
    except LockError as error:
        refusal = str(error)
    except SourceError as error:
        warning = f"{subject} cannot be checked against the lock of pack {pack.name}: {error}"
    else:
        baseline = lock.baseline(installed)
        command = f"`dlpatch check {roots[0] / pack.engine} --pack {pack.module}`"
        problems = [_line(finding, pack) for finding in findings if finding.is_refused]
        if problems := problems or _kept_out(pack, installed):
            if len(problems) > _MOST_LINES:
                problems[_MOST_LINES:] = [f"and {len(problems) - _MOST_LINES} more seams"]
            refusal = "\n".join(
                [
                    f"{subject} does not fit pack {pack.name}, which expected the code of {baseline}:",
                    *(f"  {problem}" for problem in problems),
                    f"Install a locked release ({', '.join(map(str, sorted(lock.releases)))}), see the whole "
                    f"report with {command}, or set DLPATCH_FORCE=1 to run it anyway.",
                    *[f"DLPATCH_VENDOR=none runs {pack.engine} without this pack."] * is_adapter(pack),
                ]
            )
        changed = [f"{f.seam.name} ({f.verdict})" for f in findings if f.verdict != "ok" and not f.is_refused]
        if changed:
            more = f" and {len(changed) - _MOST_NAMED} more" * (len(changed) > _MOST_NAMED)
            warning = (
                f"{subject} runs untested: pack {pack.name} was locked with {baseline}, and cannot vouch for "
                f"{', '.join(changed[:_MOST_NAMED])}{more}. {command} shows why."
            )
        elif installed != baseline:
            warning = (
                f"{subject} runs untested: it is not in the lock of pack {pack.name}, "
                f"but its seams are those of {baseline}."
            )
    return refusal, None if refusal else warning, stamps | files.stamps


def _line(finding: Finding, pack: Pack) -> str:
    reasons = [*finding.details, *finding.misfits] or ["its code changed"] * (finding.verdict != "missing")
    leaning = f"{' and '.join(sorted(finding.seam.roles))} by {', '.join(finding.patches(pack.name))}"
    return "; ".join([f"{finding.seam.name}: {finding.verdict} ({leaning})", *reasons])


def _kept_out(pack: Pack, version: Version) -> list[str]:
    engine = load_matrix().engines.get(pack.engine)
    if not engine or not is_adapter(pack):
        return []
    return [f"{seam} keeps this release out" for seam in engine.kept_out.get(str(version), ())]
