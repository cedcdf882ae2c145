"""Compares releases with the locks of packs. This is the work of `dlpatch check`."""

import contextlib
import difflib
from dataclasses import dataclass, field

from packaging.version import Version

from dlpatch.base.cache_dir import cache_folder
from dlpatch.drift.compare import Finding, compare
from dlpatch.drift.dependencies import PackDependencies
from dlpatch.drift.lockfile import lock_path, read_lock
from dlpatch.drift.source.reader import Reader
from dlpatch.drift.source.reading_cache import cached_reader
from dlpatch.drift.source.sources import Source, open_source
from dlpatch.drift.source.syntax import gc_paused
from dlpatch.errors import DlpatchError, SourceError
from dlpatch.packs.pack import Pack
from dlpatch.releases.catalogue import load_matrix

__all__ = ["Check", "Comparison", "check_releases"]

_CLEAN, _DRIFT, _UNCHECKED = 0, 1, 2
_MAX_DIFF_LINES = 24


@dataclass
class Comparison:
    """A comparison holds the findings for one release against the lock of one pack."""

    source: Source
    pack: Pack
    baseline: Version
    findings: list[Finding]

    @property
    def exit_code(self) -> int:
        if any(finding.verdict == "unresolved" for finding in self.findings):
            return _UNCHECKED
        return _DRIFT if any(finding.is_drift for finding in self.findings) else _CLEAN

    @property
    def would_run(self) -> bool:
        return not any(finding.is_refused for finding in self.findings)


@dataclass
class Check:
    """A check is the whole result of one `dlpatch check`."""

    comparisons: list[Comparison] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)

    @property
    def exit_code(self) -> int:
        return _UNCHECKED if self.errors else max((c.exit_code for c in self.comparisons), default=_CLEAN)


def check_releases(sources: list[str], packs: list[Pack]) -> Check:
    """Compares each source with each pack of its engine. An error in one does not stop the others."""
    result = Check()
    engines = sorted({pack.engine for pack in packs})
    dependencies: dict[Pack, PackDependencies] = {}
    for text in sources:
        try:
            source = open_source(text, engines)
        except (DlpatchError, OSError) as error:
            result.errors.append(str(error))
            continue
        with cached_reader(source) as reader, gc_paused():
            for pack in (pack for pack in packs if pack.engine == source.engine):
                try:
                    if pack not in dependencies:
                        dependencies[pack] = PackDependencies(pack)
                    if dependencies[pack].all or lock_path(pack).exists() or len(packs) == 1:
                        result.comparisons.append(_compare(source, reader, dependencies[pack]))
                except (DlpatchError, OSError) as error:
                    if str(error) not in result.errors:
                        result.errors.append(str(error))
    return result


def _compare(source: Source, reader: Reader, dependencies: PackDependencies) -> Comparison:
    lock = read_lock(dependencies.pack)
    baseline = lock.baseline(source.version)
    findings = compare(dependencies, lock, reader, source.version)
    baseline_code = _BaselineCode(source, baseline)
    for finding in findings:
        if finding.verdict != "body" or not finding.is_drift:
            continue
        if (before := baseline_code.text(finding)) is None:
            finding.details.append(f"no diff: the code of {baseline} is neither cached nor on the index")
        else:
            finding.diff = _short_diff(before, reader.text(finding.seam.name))
    return Comparison(source, dependencies.pack, baseline, findings)


def _short_diff(before: str, after: str) -> list[str]:
    lines = list(difflib.unified_diff(before.splitlines(), after.splitlines(), n=1, lineterm=""))
    lines = ["..." if line.startswith("@@") else line for line in lines[3:]]
    if len(lines) > _MAX_DIFF_LINES:
        lines[_MAX_DIFF_LINES:] = [f"... {len(lines) - _MAX_DIFF_LINES} more lines"]
    return lines


class _BaselineCode:
    """Finds a seam's code in the baseline release: in the cache that `lock` fills, or on the index."""

    def __init__(self, source: Source, baseline: Version) -> None:
        self._engine = source.engine
        # The name of a private engine is not sent to an index that it did not come from.
        project = source.project or (source.engine if source.engine in load_matrix().engines else None)
        self._release = project and f"{project}=={baseline}"
        self._reader: Reader | None = None

    def text(self, finding: Finding) -> str | None:
        """Returns the code, or None if no code with the hash in the lock can be found."""
        assert finding.old
        with contextlib.suppress(OSError):
            return cache_folder("code", finding.old.code).read_text(encoding="utf-8")
        with contextlib.suppress(SourceError, OSError):
            if release := self._release:
                self._release = None  # The index is asked only once, even if it fails.
                self._reader = Reader(open_source(release, [self._engine]).files, self._engine)
            if self._reader and self._reader.read(finding.seam.name).code == finding.old.code:
                return self._reader.text(finding.seam.name)
        return None
