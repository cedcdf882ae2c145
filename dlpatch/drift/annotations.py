"""Writes the lines by which GitHub Actions marks a place in a pull request."""

import os

from dlpatch.packs.patch import Site

__all__ = ["annotation", "shown"]


def annotation(level: str, title: str, message: str, site: Site | None = None) -> str:
    workspace = os.environ.get("GITHUB_WORKSPACE") or "."
    fields = {"file": os.path.relpath(site.file, workspace), "line": str(site.line)} if site else {}
    properties = ",".join(
        f"{key}={_escape(value, ':,')}" for key, value in (fields | {"title": title}).items()
    )
    return f"::{level} {properties}::{_escape(message)}"


def shown(site: Site) -> str:
    """Returns `file:line`, with a short path for a file under the working folder."""
    relative = os.path.relpath(site.file or ".")
    return f"{site.file if relative.startswith('..') else relative}:{site.line}"


def _escape(text: str, also: str = "") -> str:
    for character in f"%\r\n{also}":
        text = text.replace(character, f"%{ord(character):02X}")
    return text
