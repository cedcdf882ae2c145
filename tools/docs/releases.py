"""Generates the version matrix and the support windows."""

from collections.abc import Iterable

from dlpatch.cli.matrix import built_in_packs
from dlpatch.drift.retirement import retirements
from dlpatch.packs.patch import Patch
from dlpatch.releases.catalogue import EVIDENCE, load_matrix
from dlpatch.releases.table import cell_rows, hardware_caveat, kept_out_rows
from tools.docs.markdown import table

__all__ = ["retiring_patches", "support_windows", "version_matrix"]


def version_matrix() -> str:
    matrix = load_matrix()
    header, *rows = cell_rows(matrix)
    parts = [
        table(header, rows),
        table(["Evidence", "Meaning"], [[f"`{name}`", meaning] for name, meaning in EVIDENCE.items()]),
        hardware_caveat(matrix),
    ]
    if kept_out := kept_out_rows(matrix):
        rows = [[name, ", ".join(f"`{seam}`" for seam in seams)] for name, seams in kept_out]
        parts.append(table(["Not supported", "Kept out by"], rows))
    return "\n\n".join(filter(None, parts))


def support_windows() -> str:
    engines = load_matrix().engines.values()
    windows = [[engine.name, engine.window.rule, str(len(engine.releases))] for engine in engines]
    return table(["Engine", "Support window", "Releases in it"], windows)


def retiring_patches() -> str:
    """Returns the patches that only old releases need, by the last release that needs each."""
    packs = built_in_packs()
    rows = [
        [f"{engine.name} {retirement.version}", _listed(retirement.patches)]
        for engine in load_matrix().engines.values()
        for retirement in retirements(engine, packs)
        if retirement.patches
    ]
    return table(["When this release leaves", "These declarations go"], rows)


def _listed(patches: Iterable[Patch]) -> str:
    """Names a patch once for each range, however many targets it has."""
    return ", ".join(dict.fromkeys(f"`{patch.id}` (`{patch.condition.versions}`)" for patch in patches))
