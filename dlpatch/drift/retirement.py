"""Finds the patches that can be deleted when an old release leaves its engine's support window."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from dlpatch.packs.pack import Pack
from dlpatch.packs.patch import Patch
from dlpatch.releases.catalogue import Engine, Matrix

__all__ = ["Retirement", "as_data", "as_text", "retirements"]

# A range that admits this version has no upper bound.
_FAR_FUTURE = "999999"


@dataclass(frozen=True)
class Retirement:
    """A retirement lists the declarations that no release newer than `version` needs."""

    version: str
    #: The release leaves the window when this many more releases are supported.
    leaves_after: int
    patches: list[Patch]


def retirements(engine: Engine, packs: Sequence[Pack]) -> list[Retirement]:
    """Returns a retirement for each release but the newest, in the order in which they leave."""
    versions = list(engine.releases)
    by_last_release: dict[str, list[Patch]] = {version: [] for version in versions}
    patches = [patch for pack in packs if pack.engine == engine.name for patch in pack.patches]
    for patch in sorted(patches, key=lambda patch: (patch.id, str(patch.target))):
        admitted = [version for version in versions if patch.condition.admits(version)]
        if admitted and not patch.condition.admits(_FAR_FUTURE):
            by_last_release[admitted[-1]].append(patch)
    free_places = engine.window.size - len(versions)
    return [
        Retirement(version, free_places + position, by_last_release[version])
        for position, version in enumerate(versions[:-1], start=1)
    ]


def as_data(matrix: Matrix, packs: Sequence[Pack]) -> list[dict[str, Any]]:
    return [
        {
            "engine": engine.name,
            "rule": engine.window.rule,
            "size": engine.window.size,
            "oldest": engine.window.oldest,
            "retirements": [
                {
                    "version": retirement.version,
                    "leaves_after": retirement.leaves_after,
                    "patches": [_record(patch) for patch in retirement.patches],
                }
                for retirement in retirements(engine, packs)
            ],
        }
        for engine in matrix.engines.values()
    ]


def as_text(matrix: Matrix, packs: Sequence[Pack]) -> str:
    return "\n\n".join("\n".join(_section(engine, packs)) for engine in matrix.engines.values())


def _record(patch: Patch) -> dict[str, str | None]:
    return {
        "id": patch.id,
        "target": str(patch.target),
        "versions": str(patch.condition.versions),
        "remove_when": patch.remove_when,
    }


def _section(engine: Engine, packs: Sequence[Pack]) -> Iterator[str]:
    yield f"The support window of {engine.name} holds {engine.window.rule}."
    with_patches = [retirement for retirement in retirements(engine, packs) if retirement.patches]
    for retirement in with_patches:
        count = retirement.leaves_after
        releases = "1 more release" if count == 1 else f"{count} more releases"
        yield f"  {retirement.version} leaves it after {releases}. These patches would go with it:"
        for patch in retirement.patches:
            yield f"    {patch.id} ({patch.condition.versions}) on {patch.target}"
            if patch.remove_when:
                yield f"      remove when: {patch.remove_when}"
    if not with_patches:
        yield "  No patch serves only its older releases."
