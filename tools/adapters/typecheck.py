"""Type-checks each adapter against the source of its engine's newest supported release.

Engines annotate too loosely for mypy's strict rules. So only the errors count that say a name or an argument
does not exist.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

from dlpatch.drift.source.sources import Source
from tools.adapters.releases import add_engines_argument, newest_sources

__all__ = ["missing_names", "mypy_errors"]

_ROOT = Path(__file__).parents[2]
_CODES = ("abstract", "attr-defined", "call-arg", "import-not-found")
# The adapters keep their own state on the engines' objects under such names. And an attribute that an
# engine first sets to None has no other type.
_HARMLESS = ('"dlpatch_', '"_dlpatch_', '"None" has no')
_CONFIG = """\
[mypy]
check_untyped_defs = True
explicit_package_bases = True
follow_imports = silent
ignore_missing_imports = True
cache_dir = {folder}/cache
mypy_path = {folder}

[mypy-{engine}.*]
ignore_missing_imports = False
ignore_errors = True

[mypy-torch.*,transformers.*]
follow_imports = skip
follow_imports_for_stubs = True
"""


def mypy_errors(source: Source, code: Path) -> list[dict[str, Any]]:
    """Returns what mypy finds in a package's folder, with this release as the engine."""
    folder = _ROOT / "build" / "sources" / f"{source.engine}-{source.version}"
    for name in source.files.python_files(source.engine):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(source.files.read(name) or b"")
    config = folder / "mypy.ini"
    config.write_text(_CONFIG.format(folder=folder, engine=source.engine), encoding="utf-8")
    root = next(parent for parent in code.absolute().parents if not (parent / "__init__.py").exists())
    package = str(code.absolute().relative_to(root))
    command = [sys.executable, "-m", "mypy", "--config-file", str(config), "--output", "json", package]
    result = subprocess.run(command, cwd=root, capture_output=True, text=True, check=False)
    if result.returncode not in (0, 1):
        raise SystemExit(f"mypy could not read {source.label}:\n{result.stdout}{result.stderr}")
    return [json.loads(line) for line in result.stdout.splitlines() if line]


def missing_names(source: Source, adapter: Path) -> list[str]:
    """Returns a line for each name or argument that the adapter uses and the release lacks."""
    return [
        f"{error['file']}:{error['line']}: {error['message']}"
        for error in mypy_errors(source, adapter)
        if error["code"] in _CODES and not any(mark in error["message"] for mark in _HARMLESS)
    ]


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.adapters.typecheck", description=__doc__)
    add_engines_argument(parser)
    count = 0
    for source in newest_sources(parser.parse_args().engines):
        errors = missing_names(source, _ROOT / "dlpatch" / "engines" / source.engine)
        print(*errors, f"{source.label}: {len(errors)} errors", sep="\n", flush=True)
        count += len(errors)
    return int(count > 0)


if __name__ == "__main__":
    sys.exit(main())
