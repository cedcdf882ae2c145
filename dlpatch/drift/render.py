"""A check, for a terminal, as JSON and as GitHub annotations."""

import os
from collections import Counter
from collections.abc import Iterator
from typing import Any

from dlpatch.drift.check import Check, Comparison
from dlpatch.drift.compare import Finding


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
            level = (
                "error" if finding.is_drift else "warning" if finding.verdict == "unresolved" else "notice"
            )
            file, line = _declaration(comparison, finding)
            title = f"{comparison.source.label}: {finding.verdict} {finding.seam.name}"
            fields = {"file": os.path.relpath(file, workspace), "line": line, "title": title}
            properties = ",".join(f"{key}={_escape(str(value), ':,')}" for key, value in fields.items())
            message = "\n".join([finding.seam.name, *_explanation(comparison, finding)])
            lines.append(f"::{level} {properties}::{_escape(message)}")
    return "\n".join(lines)


def _changed(comparison: Comparison) -> list[Finding]:
    """The worst first."""
    changed = [finding for finding in comparison.findings if finding.verdict != "ok"]
    return sorted(changed, key=lambda f: (not f.is_refused, not f.is_drift, f.verdict != "unresolved"))


def _section(comparison: Comparison) -> Iterator[str]:
    pack = comparison.pack.name
    yield f"{comparison.source.label} against {comparison.baseline} in the lock of pack {pack}"
    notes = []
    for finding in _changed(comparison):
        if finding.verdict == "body" and not finding.is_drift:
            notes.append(f"  note  {finding.seam.name}: other body; {_leaning(comparison, finding)}")
        else:
            yield ""
            yield f"  {finding.verdict}  {finding.seam.name}"
            yield from (f"      {line}" for line in _explanation(comparison, finding))
    yield from [""] * bool(notes) + notes
    yield from [""] * bool(_changed(comparison))
    counts = Counter(finding.verdict for finding in comparison.findings)
    summary = ", ".join(f"{count} {verdict}" for verdict, count in counts.most_common())
    outcome = ("Clean", "Drift", "Could not check every seam")[comparison.exit_code]
    start = "would run" if comparison.would_run else "would be refused at run time"
    yield f"  {outcome}: {summary}. It {start}." if counts else "  Clean: no seam applies to this release."


def _leaning(comparison: Comparison, finding: Finding) -> str:
    who = ", ".join(finding.patches(comparison.pack.name))
    return f"{' and '.join(sorted(finding.seam.roles))} by {who}"


def _explanation(comparison: Comparison, finding: Finding) -> Iterator[str]:
    yield _leaning(comparison, finding)
    if finding.new.place and finding.new.code:
        yield f"at {finding.new.place}"
    if finding.verdict == "signature" and finding.old and finding.old.signatures:
        yield from (f"old: {signature}" for signature in finding.old.signatures)
        yield from (f"new: {signature}" for signature in finding.new.signatures)
    yield from (*finding.details, *finding.diff)
    if finding.is_refused:
        yield "refused at run time" + "".join(f": {misfit}" for misfit in finding.misfits[:1])
        yield from finding.misfits[1:]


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
        "detail": "; ".join([*finding.details, *finding.misfits]),
        "old_signature": " | ".join(finding.old.signatures if finding.old else ()) or None,
        "new_signature": " | ".join(finding.new.signatures) or None,
        "moved_to": finding.moved_to,
        "diff": "\n".join(finding.diff) or None,
    }


def _declaration(comparison: Comparison, finding: Finding) -> tuple[str, int]:
    """Where in the pack an annotation belongs."""
    for lean in finding.seam.leans:
        if code := getattr(lean.patch and lean.patch.function, "__code__", None):
            return code.co_filename, code.co_firstlineno
    return comparison.pack.file or ".", 1


def _escape(text: str, also: str = "") -> str:
    for character in f"%\r\n{also}":
        text = text.replace(character, f"%{ord(character):02X}")
    return text
