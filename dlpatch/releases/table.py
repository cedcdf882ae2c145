"""Renders the version matrix as text and as JSON data."""

from typing import Any

from packaging.version import Version

from dlpatch.releases.catalogue import EVIDENCE, Matrix

__all__ = ["as_data", "as_text", "cell_rows", "hardware_caveat", "kept_out_rows"]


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
                "cards": list(engine.cell(version, vendor).cards),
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
    rows = cell_rows(matrix)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    lines += [
        "",
        *(f"{name:<10} {meaning}" for name, meaning in EVIDENCE.items()),
        "",
        hardware_caveat(matrix),
    ]
    if kept_out := kept_out_rows(matrix):
        lines += [
            "",
            "These releases are kept out by these seams:",
            *(f"  {name}: {', '.join(seams)}" for name, seams in kept_out),
        ]
    return "\n".join(lines)


def cell_rows(matrix: Matrix) -> list[list[str]]:
    """Returns a header, and then a row for each release with its evidence for each vendor."""
    rows = [["Release", *matrix.vendors, "torch tried"]]
    for engine in matrix.engines.values():
        for version in engine.releases:
            cells = [engine.cell(version, vendor) for vendor in matrix.vendors]
            tried = sorted({torch for cell in cells for torch in cell.torch}, key=Version)
            rows.append([f"{engine.name} {version}", *(cell.evidence for cell in cells), ", ".join(tried)])
    return rows


def kept_out_rows(matrix: Matrix) -> list[tuple[str, list[str]]]:
    """Returns each release that is kept out, with the seams that keep it out."""
    return [
        (f"{engine.name} {version}", list(engine.kept_out[version]))
        for engine in matrix.engines.values()
        for version in sorted(engine.kept_out, key=Version)
    ]


def hardware_caveat(matrix: Matrix) -> str:
    """Returns sentences that name the cards which have run, and the vendors without `hardware` evidence."""
    cells = as_data(matrix)["cells"]
    ran = {cell["vendor"] for cell in cells if cell["evidence"] == "hardware"}
    never = [vendor for vendor in matrix.vendors if vendor not in ran]
    cards = sorted({f"{card} ({cell['vendor']})" for cell in cells for card in cell["cards"]})
    sentences = [f"These cards have run: {', '.join(cards)}."] if cards else []
    if never:
        sentences.append(f"Nothing has run on a real device of: {', '.join(never)}.")
    return " ".join(sentences)
