"""Reads TOML on every supported Python."""

import sys
from pathlib import Path
from typing import Any

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

__all__ = ["read_toml"]


def read_toml(path: Path) -> dict[str, Any]:
    """Parses a file, with or without a byte order mark. Raises OSError or ValueError."""
    content: dict[str, Any] = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    return content
