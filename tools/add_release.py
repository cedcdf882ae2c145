"""Adds a release of an engine: it locks it, runs the short suite on it, and rewrites the tables.

If a step fails, every file is put back, so that no release is listed or locked without having run.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import textwrap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from packaging.version import Version

from dlpatch.drift.source.sources import open_source
from dlpatch.errors import DlpatchError
from dlpatch.releases.catalogue import Engine, load_matrix

__all__ = ["restored_on_failure", "with_release"]

_ROOT = Path(__file__).parents[1]
_RELEASES = _ROOT / "dlpatch/releases/releases.toml"
_WRITTEN = (
    *("dlpatch/releases/*.toml", "dlpatch/**/*.lock", "tests/engines/evidence.json"),
    *("README.md", "docs/**/*.md"),
)


def with_release(text: str, engine: Engine, version: Version) -> str:
    """Returns the text of releases.toml with one more release. Raises `DlpatchError` if it cannot have it."""
    releases = sorted({*map(Version, engine.releases), version})
    if len(releases) == len(engine.releases):
        raise DlpatchError(f"{engine.name} {version} is supported already.")
    if len(releases) > engine.window.size or version < Version(engine.window.oldest):
        raise DlpatchError(
            f"{engine.name} {version} does not fit the support window, which holds {engine.window}. "
            'To drop a release, see "Adding a release" in CONTRIBUTING.md.'
        )
    listed = textwrap.indent(textwrap.fill(" ".join(f'"{each}",' for each in releases), 96), "    ")
    return re.sub(
        rf"(?s)(\[engines\.{engine.name}\].*?releases = \[).*?\]", rf"\1\n{listed}\n]", text, count=1
    )


@contextmanager
def restored_on_failure(paths: Sequence[Path]) -> Iterator[None]:
    before = {path: path.read_bytes() for path in paths}
    try:
        yield
    except BaseException:
        for path, content in before.items():
            path.write_bytes(content)
        raise


def _run(*command: str, check: bool = True, **variables: str) -> None:
    print("$", *command, flush=True)
    subprocess.run(command, cwd=_ROOT, env=os.environ | variables, check=check)


def _add(engine: Engine, version: Version) -> None:
    text, source = _RELEASES.read_text(encoding="utf-8"), f"{engine.name}=={version}"
    text = with_release(text, engine, version)
    # The lock is about to accept these changes, so this is the moment to read them.
    _run("dlpatch", "check", source, "--pack", "dlpatch", check=False)
    paths = [path for pattern in _WRITTEN for path in _ROOT.glob(pattern)]
    with restored_on_failure(paths), tempfile.NamedTemporaryFile(suffix=".jsonl") as results:
        _RELEASES.write_text(text, encoding="utf-8")
        _run("dlpatch", "lock", source, "--pack", "dlpatch")
        _run(
            "nox", "--session", "release", "--", engine.name, str(version), ENGINE_SUITE_RESULTS=results.name
        )
        _run(sys.executable, "-m", "tools.evidence", "--record", results.name)
        _run(sys.executable, "-m", "tools.docs")


def main() -> int:
    parser = argparse.ArgumentParser(prog="make add-release", description=__doc__)
    parser.add_argument("engine", type=lambda name: name.strip().lower(), choices=list(load_matrix().engines))
    parser.add_argument("version", nargs="?", help="the default is the newest on the index")
    options = parser.parse_args()
    try:
        source = open_source("==".join(filter(None, [options.engine, options.version])), [options.engine])
        _add(load_matrix().engines[options.engine], source.version)
    except (DlpatchError, subprocess.CalledProcessError) as error:
        print(f"Nothing was added. {error}", file=sys.stderr)
        return 1
    print(f"Added {source.label}. Review the changed files, and commit them.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
