"""Measures `dlpatch scan` on the upgrade commits of a plugin's git repository.

It scans the commit before each. The breakages to find come from another tool: they are the errors that mypy
has with the new release and not with the old, at lines that the plugin's authors then changed. An error of
`scan` at a line that they left alone is listed, because only a reader can tell whether it is false.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from dlpatch.drift.scan.scan import scan
from dlpatch.drift.source.sources import Source, open_pair
from tools.adapters.typecheck import mypy_errors

_CODES = ("abstract", "attr-defined", "call-arg", "import-not-found", "override")
# A change this near to a line may belong to its statement, and so may a finding.
_NEAR = 8


def _git(repository: Path, *arguments: str) -> bytes:
    return subprocess.run(["git", "-C", repository, *arguments], capture_output=True, check=True).stdout


def _changed_lines(diff: str) -> dict[str, set[int]]:
    """Returns the lines of each file's old side that lie near a change."""
    lines: dict[str, set[int]] = defaultdict(set)
    file = ""
    for name, start, count in re.findall(r"(?m)^--- a/(.*)|^@@ -(\d+)(?:,(\d+))?", diff):
        file = name or file
        if start:
            lines[file].update(range(int(start) - _NEAR, int(start) + int(count or 1) + 2))
    return lines


def _type_errors(source: Source, package: Path) -> dict[tuple[str, int], str]:
    errors = mypy_errors(source, package)
    return {(each["file"], each["line"]): each["message"] for each in errors if each["code"] in _CODES}


def _measure(repository: Path, package: str, commit: str, old: Source, new: Source) -> None:
    diff = _git(repository, "diff", "-U0", "--no-renames", f"{commit}^", commit, "--", package)
    changed = _changed_lines(diff.decode(errors="replace"))
    with tempfile.TemporaryDirectory() as root:
        archive = _git(repository, "archive", f"{commit}^", package)
        subprocess.run(["tar", "-x", "-C", root], input=archive, check=True)
        folder = Path(root, package)
        found = scan(folder, old, new, whole_diffs=False).breakages
        before, after = _type_errors(old, folder), _type_errors(new, folder)
    places = [(str(Path(each.site.file).relative_to(root)), each.site.line, each) for each in found]
    mended = {(file, line): text for (file, line), text in after.items() if line in changed[file]}
    mended = {place: text for place, text in mended.items() if place not in before}
    missed = [
        f"{file}:{line}: {text}"
        for (file, line), text in mended.items()
        if not any(
            other == file and each.verdict != "body" and (abs(line - at) <= 1 or _names(text, each.seam))
            for other, at, each in places
        )
    ]
    errors = [(file, line, each) for file, line, each in places if each.level == "error"]
    left = [f"{f}:{n}: {each.seam}: {each.details[0]}" for f, n, each in errors if n not in changed[f]]
    print(
        f"{commit}, {old.label} to {new.label}: {len(mended) - len(missed)} of {len(mended)} breakages "
        f"found; {len(errors)} errors, of which the commit left {len(left)} alone",
        *(f"  missed {text}" for text in missed),
        *(f"  left {text}" for text in left),
        sep="\n",
        flush=True,
    )


def _names(message: str, seam: str) -> bool:
    """Tells whether mypy's message is about the seam. It reports a missing module once, at its import."""
    return any(f'"{name}"' in message for name in (seam.partition(":")[0], re.split(r"[:.]", seam)[-1]))


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.adapters.plugin_history", description=__doc__)
    parser.add_argument("repository", type=Path)
    parser.add_argument("package", help="the plugin's package, as a folder of the repository")
    parser.add_argument(
        "upgrades", nargs="+", metavar="COMMIT,OLD,NEW", help="such as 1a2b,vllm==0.14.0,0.15.0"
    )
    options = parser.parse_args()
    for commit, old, new in (upgrade.split(",") for upgrade in options.upgrades):
        _measure(options.repository, options.package, commit, *open_pair(old, new))
    return 0


if __name__ == "__main__":
    sys.exit(main())
