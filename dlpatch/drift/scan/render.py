"""Renders the result of a scan as text, as JSON data and as annotations for GitHub Actions."""

from typing import Any

from dlpatch.drift.annotations import annotation, shown
from dlpatch.drift.scan.scan import Breakage, Scan

__all__ = ["as_annotations", "as_data", "as_text"]


def as_text(scan: Scan) -> str:
    lines = []
    for each in scan.breakages:
        lines.append(f"{shown(each.site)}: {each.level}: {_heading(each)}")
        lines += [f"    {line}" for line in (*each.details, *each.diff)]
    errors = sum(each.level == "error" for each in scan.breakages)
    counts = [
        _counted(errors, "error"),
        _counted(len(scan.breakages) - errors, "note"),
        _counted(scan.files, "file"),
    ]
    summary = "The step from {} to {} gives {} and {} in {}.".format(scan.old, scan.new, *counts)
    return "\n".join(
        [*lines, *[""] * bool(lines), summary + " Some code could not be scanned." * bool(scan.errors)]
    )


def as_data(scan: Scan) -> dict[str, Any]:
    return {
        "exit_code": scan.exit_code,
        "errors": scan.errors,
        "old": scan.old,
        "new": scan.new,
        "files": scan.files,
        "findings": [
            {
                "level": each.level,
                "kind": each.kind,
                "file": each.site.file,
                "line": each.site.line,
                "seam": each.seam,
                "verdict": each.verdict,
                "detail": "; ".join(each.details),
                "moved_to": each.moved_to,
                "diff": "\n".join(each.diff) or None,
            }
            for each in scan.breakages
        ],
    }


def as_annotations(scan: Scan) -> str:
    lines = [annotation("error", "dlpatch scan", error) for error in scan.errors]
    for each in scan.breakages:
        level = "error" if each.level == "error" else "notice"
        lines.append(
            annotation(
                level, f"{scan.new}: {_heading(each)}", "\n".join([*each.details, *each.diff]), each.site
            )
        )
    return "\n".join(lines)


def _heading(breakage: Breakage) -> str:
    return f"{breakage.kind} {breakage.seam}"


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
