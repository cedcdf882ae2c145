"""Renders the result of a check as text, as JSON data and as annotations for GitHub Actions."""

import os
from collections import Counter
from collections.abc import Iterator
from typing import Any

from dlpatch.drift.check import Check, Comparison
from dlpatch.drift.compare import Finding

__all__ = ["as_annotations", "as_data", "as_text"]


def as_text(check: Check) -> str:
    return "\n\n".join("\n".join(_section(comparison)) for comparison in check.comparisons)


def as_data(check: Check) -> dict[str, Any]:
    return {
        "exit_code": check.exit_code,
        "errors": check.errors,
        "releases": [
            {**_subject(comparison), "exit_code": comparison.exit_code, "would_run": comparison.would_run}
            for comparison in check.comparisons
        ],
        "seams": [
            _record(comparison, finding)
            for comparison in check.comparisons
            for finding in comparison.findings
        ],
    }


def as_annotations(check: Check) -> str:
    workspace = os.environ.get("GITHUB_WORKSPACE") or "."
    lines = [f"::error title=dlpatch check::{_escape(error)}" for error in check.errors]
    for comparison in check.comparisons:
        for finding in _changed(comparison):
            file, line = _declaration(comparison, finding)
            title = f"{comparison.source.label}: {finding.verdict} {finding.seam.name}"
            fields = {"file": os.path.relpath(file, workspace), "line": line, "title": title}
            properties = ",".join(f"{key}={_escape(str(value), ':,')}" for key, value in fields.items())
            message = "\n".join([finding.seam.name, *_explanation(comparison, finding)])
            lines.append(f"::{_level(finding)} {properties}::{_escape(message)}")
    return "\n".join(lines)


def _level(finding: Finding) -> str:
    if finding.is_drift:
        return "error"
    return "warning" if finding.verdict == "unresolved" else "notice"


def _changed(comparison: Comparison) -> list[Finding]:
    """Returns the findings that are not `ok`, the worst first."""
    changed = [finding for finding in comparison.findings if finding.verdict != "ok"]
    return sorted(changed, key=lambda f: (not f.is_refused, not f.is_drift, f.verdict != "unresolved"))


def _section(comparison: Comparison) -> Iterator[str]:
    pack, changed = comparison.pack.name, _changed(comparison)
    yield f"{comparison.source.label} against {comparison.baseline} in the lock of pack {pack}"
    notes = []
    for finding in changed:
        if finding.verdict == "body" and not finding.is_drift:
            notes.append(f"  note  {finding.seam.name}: other body; {finding.used_by(pack)}")
            notes += [f"      {line}" for line in _removal_lines(finding)]
        else:
            yield ""
            yield f"  {finding.verdict}  {finding.seam.name}"
            yield from (f"      {line}" for line in _explanation(comparison, finding))
    if notes:
        yield from ("", *notes)
    if changed:
        yield ""
    counts = Counter(finding.verdict for finding in comparison.findings)
    summary = ", ".join(f"{count} {verdict}" for verdict, count in counts.most_common())
    outcome = ("Clean", "Drift", "Could not check every seam")[comparison.exit_code]
    start = "would run" if comparison.would_run else "would be refused at run time"
    yield f"  {outcome}: {summary}. It {start}." if counts else "  Clean: no seam applies to this release."


def _explanation(comparison: Comparison, finding: Finding) -> Iterator[str]:
    yield finding.used_by(comparison.pack.name)
    if finding.new.place and finding.new.code:
        yield f"at {finding.new.place}"
    if finding.verdict == "signature" and finding.old and finding.old.signatures:
        yield from (f"old: {signature}" for signature in finding.old.signatures)
        yield from (f"new: {signature}" for signature in finding.new.signatures)
    yield from (*finding.details, *finding.diff)
    if finding.is_refused and finding.incompatibilities:
        yield f"refused at run time: {finding.incompatibilities[0]}"
        yield from finding.incompatibilities[1:]
    elif finding.is_refused:
        yield "refused at run time"
    yield from _removal_lines(finding)


def _removal_lines(finding: Finding) -> list[str]:
    """Shows each patch's `remove_when`, because the change in the engine may be the one that it waits for."""
    return [f"remove {patch_id} when: {text}" for patch_id, text in finding.remove_when.items()]


def _subject(comparison: Comparison) -> dict[str, str]:
    return {
        "pack": comparison.pack.name,
        "engine": comparison.source.engine,
        "version": str(comparison.source.version),
        "baseline": str(comparison.baseline),
    }


def _record(comparison: Comparison, finding: Finding) -> dict[str, Any]:
    return {
        "seam": finding.seam.name,
        "verdict": finding.verdict,
        "patches": finding.patches(comparison.pack.name),
        **_subject(comparison),
        "roles": sorted(finding.seam.roles),
        "drift": finding.is_drift,
        "refused": finding.is_refused,
        "detail": "; ".join([*finding.details, *finding.incompatibilities]),
        "old_signature": " | ".join(finding.old.signatures if finding.old else ()) or None,
        "new_signature": " | ".join(finding.new.signatures) or None,
        "moved_to": finding.moved_to,
        "diff": "\n".join(finding.diff) or None,
        "remove_when": finding.remove_when,
    }


def _declaration(comparison: Comparison, finding: Finding) -> tuple[str, int]:
    """Returns the file and the line of the pack at which the finding's annotation belongs."""
    for dependency in finding.seam.dependencies:
        if code := getattr(dependency.patch and dependency.patch.function, "__code__", None):
            return code.co_filename, code.co_firstlineno
    return comparison.pack.file or ".", 1


def _escape(text: str, also: str = "") -> str:
    for character in f"%\r\n{also}":
        text = text.replace(character, f"%{ord(character):02X}")
    return text
