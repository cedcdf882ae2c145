"""Caches the verdict on the installed engine until a file that it depends on changes."""

import contextlib
import json
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from dlpatch.base.cache_dir import cache_folder, digest, replacing, stamp
from dlpatch.base.modules import locate
from dlpatch.packs.pack import Pack
from dlpatch.packs.patch import Patch

__all__ = ["Judgement", "judge"]


@dataclass(frozen=True)
class Judgement:
    """A judgement holds the message that refuses an installed engine, or the warning that it runs with."""

    refusal: str | None = None
    warning: str | None = None


def judge(pack: Pack, patches: Sequence[Patch], version: str) -> Judgement:
    """Judges the installed engine by the seams of the patches that will apply. The pack must have a lock."""
    roots = _import_roots(pack.engine)
    watches = [(str(watch.target), str(watch.condition.versions)) for watch in pack.watches]
    selected = sorted((patch.id, patch.kind, str(patch.target)) for patch in patches)
    # `__file__` keeps two copies of dlpatch apart. The Python version decides which files can be parsed.
    key = digest(__file__, sys.version, pack.file, roots, version, selected, watches)
    path = cache_folder("verdicts", f"{pack.name}-{key}")
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        cached = json.loads(path.read_bytes())
        if all(stamp(file) == was for file, was in cached["files"].items()):
            return Judgement(cached["refusal"], cached["warning"])

    # It is imported only now, so that a start with a cached verdict does not pay for it.
    from dlpatch.drift.installed import judge_installed

    refusal, warning, files = judge_installed(pack, patches, version, roots)
    with contextlib.suppress(OSError), replacing(path) as scratch:
        scratch.write_text(json.dumps({"refusal": refusal, "warning": warning, "files": files}))
    return Judgement(refusal, warning)


def _import_roots(engine: str) -> list[Path]:
    spec = locate(engine)
    places = (spec.submodule_search_locations or [spec.origin or ""]) if spec else []
    return [Path(place).absolute().parents[engine.count(".")] for place in places if place]
