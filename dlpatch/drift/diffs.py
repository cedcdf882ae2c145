"""Shows how the code of a seam differs from its baseline, of which a lock holds only the hash."""

import contextlib
import difflib

from packaging.version import Version

from dlpatch.base.cache_dir import cache_folder, load_entry, save_entry
from dlpatch.drift.source.reader import Reader
from dlpatch.drift.source.sources import Source, open_source
from dlpatch.errors import SourceError
from dlpatch.releases.catalogue import load_matrix

__all__ = ["BaselineCode", "cache_code", "diff"]

_MAX_DIFF_LINES = 24


def cache_code(seam: str, reader: Reader) -> None:
    """Saves a seam's code for later diffs. A release that is on no index cannot be read again."""
    path = cache_folder("code", reader.code(seam))
    if load_entry(path) is None:
        save_entry(path, reader.text(seam))


def diff(before: str, after: str, *, whole: bool) -> list[str]:
    lines = list(difflib.unified_diff(before.splitlines(), after.splitlines(), n=1, lineterm=""))
    lines = ["..." if line.startswith("@@") else line for line in lines[3:]]
    if len(lines) > _MAX_DIFF_LINES and not whole:
        lines[_MAX_DIFF_LINES:] = [f"... {len(lines) - _MAX_DIFF_LINES} more lines, which --diff shows"]
    return lines


class BaselineCode:
    """Finds a seam's code in the baseline release: in the cache that `lock` fills, or on the index."""

    def __init__(self, source: Source, baseline: Version) -> None:
        self._engine = source.engine
        # The name of a private engine is not sent to an index that it did not come from.
        project = source.project or (source.engine if source.engine in load_matrix().engines else None)
        self._release = project and f"{project}=={baseline}"
        self._reader: Reader | None = None

    def text(self, seam: str, code: str) -> str | None:
        """Returns the code, or None if no code with this hash can be found."""
        if isinstance(cached := load_entry(cache_folder("code", code)), str):
            return cached
        with contextlib.suppress(SourceError, OSError):
            if release := self._release:
                self._release = None  # The index is asked only once, even if it fails.
                self._reader = Reader(open_source(release, [self._engine]).files, self._engine)
            if self._reader and self._reader.code(seam) == code:
                cache_code(seam, self._reader)
                return self._reader.text(seam)
        return None
