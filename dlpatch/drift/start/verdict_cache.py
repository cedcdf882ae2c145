"""Caches the verdict on the installed engine until a file that it depends on changes."""

import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from dlpatch.base.cache_dir import cache_folder, digest, load_entry, save_entry, stamp
from dlpatch.base.modules import locate
from dlpatch.drift.start.judgement import Judgement, RefusedFeature
from dlpatch.packs.pack import Pack
from dlpatch.packs.patch import Patch

__all__ = ["import_roots", "judge"]


def judge(pack: Pack, patches: Sequence[Patch], version: str) -> Judgement:
    """Judges the installed engine by the seams of the patches that will apply. The pack must have a lock."""
    roots = import_roots(pack.engine)
    watches = [(watch.role, str(watch.target), str(watch.condition.versions)) for watch in pack.watches]
    selected = sorted((p.id, p.kind, str(p.target), bool(p.independent), bool(p.compare)) for p in patches)
    # `__file__` keeps two copies of dlpatch apart. The Python version decides which files can be parsed.
    key = digest(__file__, sys.version, pack.file, roots, version, selected, watches, sorted(pack.interfaces))
    path = cache_folder("verdicts", f"{pack.name}-{key}")
    if (cached := load_entry(path)) and all(stamp(file) == was for file, was in cached["files"].items()):
        fields = cached["judgement"]
        return Judgement(**fields | {"features": [RefusedFeature(**each) for each in fields["features"]]})

    # It is imported only now, so that a start with a cached verdict does not pay for it.
    from dlpatch.drift.start.installed import judge_installed

    judgement, files = judge_installed(pack, patches, version, roots)
    if files:
        save_entry(path, {"judgement": asdict(judgement), "files": files})
    return judgement


def import_roots(engine: str) -> list[Path]:
    """Returns the entries of `sys.path` that hold the installed engine."""
    spec = locate(engine)
    places = (spec.submodule_search_locations or [spec.origin or ""]) if spec else []
    return [Path(place).absolute().parents[engine.count(".")] for place in places if place]
