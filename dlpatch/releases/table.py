"""The version matrix as a table and as data."""

from typing import Any

from packaging.version import Version

from dlpatch.releases.catalogue import EVIDENCE, Matrix


def as_data(matrix: Matrix) -> dict[str, Any]:
    return {
        "vendors": list(matrix.vendors),
        "evidence": EVIDENCE,
        "cells": [
            {
                "engine": engine.name,
                "version": version,
                "vendor": vendor,
                "evidence": engine.cell(version, vendor).evidence,
                "torch": list(engine.cell(version, vendor).torch),
            }
            for engine in matrix.engines.values()
            for version in engine.releases
            for vendor in matrix.vendors
        ],
        "kept_out": [
            {"engine": engine.name, "version": version, "seams": list(seams)}
            for engine in matrix.engines.values()
            for version, seams in engine.kept_out.items()
        ],
    }


def as_text(matrix: Matrix) -> str:
    rows = _cells(matrix)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    lines += ["", *(f"{name:<10} {meaning}" for name, meaning in EVIDENCE.items()), "", _caveat(matrix)]
    if kept_out := _kept_out(matrix):
        lines += [
            "",
            "Kept out, and by which seams:",
            *(f"  {name}: {', '.join(seams)}" for name, seams in kept_out),
        ]
    return "\n".join(lines)


def as_markdown(matrix: Matrix) -> str:
    parts = [
        _markdown(_cells(matrix)),
        _markdown([["Evidence", "Meaning"], *([f"`{name}`", meaning] for name, meaning in EVIDENCE.items())]),
        _caveat(matrix),
    ]
    if kept_out := _kept_out(matrix):
        rows = [[name, ", ".join(f"`{seam}`" for seam in seams)] for name, seams in kept_out]
        parts.append(_markdown([["Not supported", "Kept out by"], *rows]))
    return "\n\n".join(parts)


def _cells(matrix: Matrix) -> list[list[str]]:
    rows = [["Release", *matrix.vendors, "torch tried"]]
    for engine in matrix.engines.values():
        for version in engine.releases:
            cells = [engine.cell(version, vendor) for vendor in matrix.vendors]
            tried = sorted({torch for cell in cells for torch in cell.torch}, key=Version)
            rows.append([f"{engine.name} {version}", *(cell.evidence for cell in cells), ", ".join(tried)])
    return rows


def _kept_out(matrix: Matrix) -> list[tuple[str, list[str]]]:
    return [
        (f"{engine.name} {version}", list(engine.kept_out[version]))
        for engine in matrix.engines.values()
        for version in sorted(engine.kept_out, key=Version)
    ]


def _caveat(matrix: Matrix) -> str:
    cells = as_data(matrix)["cells"]
    ran = {cell["vendor"] for cell in cells if cell["evidence"] == "hardware"}
    never = [vendor for vendor in matrix.vendors if vendor not in ran]
    return f"Nothing has run on a real device of: {', '.join(never)}." if never else ""


def _markdown(rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (rows[0], ["---"] * len(rows[0]), *rows[1:]))
