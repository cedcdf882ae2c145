"""Stamps dlpatch's own code, so that a cached verdict or reading expires when that code changes."""

from pathlib import Path

from dlpatch import errors
from dlpatch.base.cache_dir import Stamp, stamp

__all__ = ["own_code_stamps"]

_PACKAGE = Path(errors.__file__).parent
# These are `drift` and all that it imports. A test compares the list with the real imports.
_PATTERNS = (
    "drift/**/*.py",
    "packs/**/*.py",
    "releases/**/*.py",
    "releases/*.toml",
    "index/**/*.py",
    "base/**/*.py",
    "env.py",
    "errors.py",
)


def own_code_stamps() -> dict[str, Stamp]:
    """Returns the stamp of each file of dlpatch that can decide a verdict or a reading, by its path."""
    return {str(file): stamp(str(file)) for pattern in _PATTERNS for file in _PACKAGE.glob(pattern)}
