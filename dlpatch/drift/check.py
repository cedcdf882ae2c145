"""Comparing releases with the locks of packs."""

import contextlib
import difflib
from dataclasses import dataclass, field

from packaging.version import Version

from dlpatch.base.cache_dir import cache_folder
from dlpatch.drift.compare import Finding, compare
from dlpatch.drift.dependencies import Leans
from dlpatch.drift.lockfile import lock_path, read_lock
from dlpatch.drift.source.reader import Reader
from dlpatch.drift.source.reading_cache import remembering_reader
from dlpatch.drift.source.sources import Source, open_source
from dlpatch.drift.source.syntax import holding_trees
from dlpatch.errors import DlpatchError, SourceError
from dlpatch.packs.pack import Pack
from dlpatch.releases.catalogue import load_matrix

CLEAN, DRIFT, UNCHECKED = 0, 1, 2
_DIFF_LINES = 24


@dataclass
class Comparison:
    """One release against one pack's lock."""

    source: Source
    pack: Pack
    baseline: Version
    findings: list[Finding]

    @property
    def exit_code(self) -> int:
        if any(finding.verdict == "unresolved" for finding in self.findings):
            return UNCHECKED
        return DRIFT if any(finding.is_drift for finding in self.findings) else CLEAN

    @property
    def would_run(self) -> bool:
        return not any(finding.is_refused for finding in self.findings)


@dataclass
class Check:
    comparisons: list[Comparison] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)

    @property
    def exit_code(self) -> int:
        return UNCHECKED if self.errors else max((c.exit_code for c in self.comparisons), default=CLEAN)


def check(sources: list[str], packs: list[Pack]) -> Check:
    """What keeps one release or pack from being checked is noted, and the others are still checked."""
    result = Check()
    engines = sorted({pack.engine for pack in packs})
    leans: dict[Pack, Leans] = {}
    for text in sources:
        try:
            source = open_source(text, engines)
        except (DlpatchError, OSError) as error:
            result.errors.append(str(error))
            continue
        with remembering_reader(source) as reader, holding_trees():
            for pack in (pack for pack in packs if pack.engine == source.engine):
                try:
                    leans[pack] = leans.get(pack) or Leans(pack)
                    if leans[pack].all or lock_path(pack).exists() or len(packs) == 1:
                        result.comparisons.append(_compare(source, reader, leans[pack]))
                except (DlpatchError, OSError) as error:
                    result.errors += [str(error)] * (str(error) not in result.errors)
    return result


def _compare(source: Source, reader: Reader, leans: Leans) -> Comparison:
    lock = read_lock(leans.pack)
    baseline = lock.baseline(source.version)
    findings = compare(leans, lock, reader, source.version)
    recoded = [finding for finding in findings if finding.verdict == "body" and finding.is_drift]
    old_code = _OldCode(source, baseline)
    for finding in recoded:
        if (before := old_code.text(finding)) is None:
            finding.details.append(f"no diff: the code of {baseline} is neither cached nor on the index")
        else:
            after = reader.text(finding.seam.name)
            lines = list(difflib.unified_diff(before.splitlines(), after.splitlines(), n=1, lineterm=""))
            lines = ["..." if line.startswith("@@") else line for line in lines[3:]]
            finding.diff = lines[:_DIFF_LINES]
            finding.diff += [f"... {len(lines) - _DIFF_LINES} more lines"] * (len(lines) > _DIFF_LINES)
    return Comparison(source, leans.pack, baseline, findings)


class _OldCode:
    """The baseline's code, from where `lock` left it or from the index, if its hash is the lock's."""

    def __init__(self, source: Source, baseline: Version) -> None:
        self._engine = source.engine
        # The name of a private engine is not sent to an index that it did not come from.
        project = source.project or (source.engine if source.engine in load_matrix().engines else None)
        self._release = project and f"{project}=={baseline}"
        self._reader: Reader | None = None

    def text(self, finding: Finding) -> str | None:
        assert finding.old
        with contextlib.suppress(OSError):
            return cache_folder("code", finding.old.code).read_text(encoding="utf-8")
        with contextlib.suppress(SourceError, OSError):
            if release := self._release:
                self._release = None
                self._reader = Reader(open_source(release, [self._engine]).files, self._engine)
            if self._reader and self._reader.read(finding.seam.name).code == finding.old.code:
                return self._reader.text(finding.seam.name)
        return None
