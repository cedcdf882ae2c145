"""Renders the result of a check as text, as JSON data and as annotations for GitHub Actions."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from dlpatch.drift.annotations import annotation, shown
from dlpatch.drift.check import Check
from dlpatch.drift.compare import Comparison
from dlpatch.drift.findings import Finding
from dlpatch.drift.source.sources import Source
from dlpatch.packs.patch import Site

__all__ = ["as_annotations", "as_data", "as_text"]

_MAX_PLACES = 4
# What to say of one seam with a verdict, and of several.
_COUNTED = {
    "signature": ("has another signature", "have another signature"),
    "unfit": ("cannot be patched", "cannot be patched"),
    "body": ("has other code", "have other code"),
    "moved": ("has moved", "have moved"),
    "missing": ("is missing", "are missing"),
    "unresolved": ("cannot be checked", "cannot be checked"),
}


def as_text(check: Check) -> str:
    sections = ["\n".join(_section(source, comparison)) for source, comparison in check.comparisons]
    left_out = [f"The pack {name} was left out, because {why}." for name, why in check.left_out.items()]
    return "\n\n".join(filter(None, [*sections, "\n".join(left_out)]))


def as_data(check: Check) -> dict[str, Any]:
    comparisons = [comparison for _, comparison in check.comparisons]
    return {
        "exit_code": check.exit_code,
        "errors": check.errors,
        "left_out": check.left_out,
        "releases": [
            {
                **_subject(comparison),
                "exit_code": comparison.exit_code,
                "would_run": None
                if comparison.to_compare and not comparison.is_refused
                else not comparison.is_refused,
                "refused_features": [feature.name for feature in comparison.refused_features],
            }
            for comparison in comparisons
        ],
        "seams": [
            _record(comparison, finding) for comparison in comparisons for finding in comparison.findings
        ],
    }


def as_annotations(check: Check) -> str:
    lines = [annotation("error", "dlpatch check", error) for error in check.errors]
    for source, comparison in check.comparisons:
        for finding in _changed(comparison):
            level = (
                "error"
                if finding.is_drift or finding.problems
                else "warning"
                if finding.verdict == "unresolved"
                else "notice"
            )
            title = f"{source.label}: {finding.verdict} {finding.seam.name}"
            message = "\n".join([finding.seam.name, *_explanation(comparison, finding)])
            lines.append(annotation(level, title, message, finding.sites[0]))
    return "\n".join(lines)


def _changed(comparison: Comparison) -> list[Finding]:
    """Returns the findings that are not `ok`, the worst first."""
    changed = [finding for finding in comparison.findings if finding.verdict != "ok"]
    return sorted(changed, key=lambda f: (not f.problems, not f.is_drift, f.verdict != "unresolved"))


def _section(source: Source, comparison: Comparison) -> Iterator[str]:
    changed = _changed(comparison)
    yield (
        f"{source.label} against {comparison.baseline} in the lock of pack "
        f"{comparison.dependencies.pack.name}"
    )
    notes = []
    for finding in changed:
        if finding.verdict == "body" and not finding.is_drift:
            notes.append(
                f"  note  {finding.seam.name}: other body; {comparison.used_by(finding)} "
                f"({shown(finding.sites[0])})"
            )
            notes += [f"      {line}" for line in (*finding.diff, *_removal_lines(finding))]
        else:
            yield from ("", f"  {finding.verdict}  {finding.seam.name}")
            yield from (f"      {line}" for line in _explanation(comparison, finding))
    if notes:
        yield from ("", *notes)
    if changed:
        yield ""
    if comparison.unrecorded and comparison.version != comparison.baseline:
        yield (
            f"  The lock has no record of {comparison.unrecorded} of the seams, so only their existence was "
            f"checked. Lock {comparison.baseline} again to compare them."
        )
    yield f"  {_summary(comparison)}"


def _summary(comparison: Comparison) -> str:
    total = len(comparison.findings)
    if not total:
        return "Clean: no seam applies to this release."
    counts = Counter("unfit" if f.is_unfit and not f.details else f.verdict for f in _changed(comparison))
    parts = [f"{count} {_COUNTED[verdict][count > 1]}" for verdict, count in counts.items()]
    seams = f"{total} seam{'s' * (total > 1)}"
    listed = f"of {seams}, {', '.join(parts[:-1])}{' and ' * (len(parts) > 1)}{''.join(parts[-1:])}"
    outcome = ("Clean", "Drift", "Could not check every seam")[comparison.exit_code]
    return f"{outcome}: {listed if parts else f'of {seams}, none has changed'}. {_at_run_time(comparison)}"


def _at_run_time(comparison: Comparison) -> str:
    if comparison.is_refused:
        return "It would be refused at run time."
    features = " and ".join(feature.name for feature in comparison.refused_features)
    without = f" without {features}" if features else ""
    if ids := " and ".join(sorted({patch.id for patch in comparison.to_compare})):
        return f"Whether it runs{without} depends on the comparison that {ids} makes at import."
    if any(finding.verdict == "unresolved" for finding in comparison.findings):
        return f"It would start{without}, with a warning."
    return f"It would run{without}."


def _explanation(comparison: Comparison, finding: Finding) -> Iterator[str]:
    yield f"{comparison.used_by(finding)} ({_places(finding.sites)})"
    if finding.new.place and finding.new.state == "found":
        yield f"at {finding.new.place}"
    yield from (*finding.details, *finding.diff)
    refused = (
        "refused at run time"
        if None in finding.features
        else "refuses " + " and ".join(f.name for f in finding.features if f)
    )
    reasons: dict[str, list[Site]] = {}
    for problem in finding.problems:
        reasons.setdefault(problem.text, []).append(problem.dependency.site)
    for text, sites in list(reasons.items())[:_MAX_PLACES]:
        yield f"{refused}: {text}" + (f" ({_places(sites)})" if len(reasons) > 1 else "")
    yield from _removal_lines(finding)


def _places(sites: list[Site]) -> str:
    sites = list(dict.fromkeys(sites))
    more = f" and {len(sites) - _MAX_PLACES} more" if len(sites) > _MAX_PLACES else ""
    return ", ".join(map(shown, sites[:_MAX_PLACES])) + more


def _remove_when(finding: Finding) -> dict[str, str]:
    patches = [dependency.patch for dependency in finding.seam.dependencies if dependency.patch]
    return dict(sorted((patch.id, patch.remove_when) for patch in patches if patch.remove_when))


def _removal_lines(finding: Finding) -> list[str]:
    """Shows each patch's `remove_when`, because the change in the engine may be the one that it waits for."""
    return [f"remove {patch_id} when: {text}" for patch_id, text in _remove_when(finding).items()]


def _subject(comparison: Comparison) -> dict[str, str]:
    pack = comparison.dependencies.pack
    return {
        "pack": pack.name,
        "engine": pack.engine,
        "version": str(comparison.version),
        "baseline": str(comparison.baseline),
    }


def _record(comparison: Comparison, finding: Finding) -> dict[str, Any]:
    return {
        "seam": finding.seam.name,
        "verdict": finding.verdict,
        "patches": comparison.patch_ids(finding.seam.dependencies),
        **_subject(comparison),
        "file": finding.sites[0].file,
        "line": finding.sites[0].line,
        "roles": sorted(finding.seam.roles),
        "drift": finding.is_drift,
        "refused": bool(finding.problems),
        "features": []
        if None in finding.features
        else [feature.name for feature in finding.features if feature],
        "detail": "; ".join(finding.reasons),
        "old_signature": " | ".join(finding.old.signatures if finding.old else ()) or None,
        "new_signature": " | ".join(finding.new.signatures) or None,
        "moved_to": finding.moved_to,
        "diff": "\n".join(finding.diff) or None,
        "remove_when": _remove_when(finding),
    }
