"""Takes apart the addresses of indexes and files."""

from pathlib import Path
from urllib.parse import unquote, urlsplit

__all__ = ["local_path", "without_login"]


def local_path(url: str) -> Path | None:
    """Returns the absolute path that a path or a `file:` address names, or None for a remote address."""
    parts = urlsplit(url)
    if parts.scheme == "file":
        return Path(unquote(parts.path)).absolute()
    return None if parts.scheme else Path(url).expanduser().absolute()


def without_login(url: str) -> str:
    """Returns the address without its user name and password, so that a message can show it."""
    parts = urlsplit(url)
    return parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl() if "@" in parts.netloc else url
