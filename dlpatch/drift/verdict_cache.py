"""The verdict on the installed engine, cached until one of the files that it was read from changes."""

import contextlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from dlpatch.base.cache_dir import cache_folder, digest, replacing, stamp
from dlpatch.base.modules import locate
from dlpatch.packs.pack import Pack
from dlpatch.packs.patch import Patch


@dataclass(frozen=True)
class Judgement:
    refusal: str | None = None
    warning: str | None = None


def judge(pack: Pack, patches: Sequence[Patch], version: str) -> Judgement:
    """Judge the installed engine by the seams of the patches that will apply. The pack must have a lock."""
    roots = _import_roots(pack.engine)
    watches = [(str(watch.target), str(watch.condition.versions)) for watch in pack.watches]
    selected = sorted((patch.id, patch.kind, str(patch.target)) for patch in patches)
    path = cache_folder(
        "verdicts", f"{pack.name}-{digest(__file__, pack.file, roots, version, selected, watches)}"
    )
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        cached = json.loads(path.read_bytes())
        if all(stamp(file) == was for file, was in cached["files"].items()):
            return Judgement(cached["refusal"], cached["warning"])

    from dlpatch.drift.installed import judge_installed

    refusal, warning, files = judge_installed(pack, patches, version, roots)
    with contextlib.suppress(OSError), replacing(path) as scratch:
        scratch.write_text(json.dumps({"refusal": refusal, "warning": warning, "files": files}))
    return Judgement(refusal, warning)


def _import_roots(engine: str) -> list[Path]:
    spec = locate(engine)
    places = (spec.submodule_search_locations or [spec.origin or ""]) if spec else []
    return [Path(place).absolute().parents[engine.count(".")] for place in places if place]
