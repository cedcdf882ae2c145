"""Generates the version matrix and the support windows."""

from dlpatch.cli.matrix import built_in_packs
from dlpatch.drift.retirement import retirements
from dlpatch.releases.catalogue import EVIDENCE, load_matrix
from dlpatch.releases.table import cell_rows, hardware_caveat, kept_out_rows
from tools.docs.markdown import table

__all__ = ["support_windows", "version_matrix"]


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
    engines, packs = load_matrix().engines.values(), built_in_packs()
    windows = [[engine.name, engine.window.rule, str(len(engine.releases))] for engine in engines]
    patches = [
        [
            f"{engine.name} {retirement.version}",
            f"`{patch.id}`",
            f"`{patch.condition.versions}`",
            patch.remove_when or "",
        ]
        for engine in engines
        for retirement in retirements(engine, packs)
        for patch in retirement.patches
    ]
    parts = [
        table(["Engine", "Support window", "Releases in it"], windows),
        table(["When this release leaves", "This patch goes", "Its range", "Remove when"], patches),
    ]
    return "\n\n".join(parts)
