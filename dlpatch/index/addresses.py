"""Takes apart the addresses of indexes and files, and keeps their logins out of messages."""

import os
import re
from pathlib import Path
from urllib.parse import unquote, urlsplit

__all__ = ["is_malformed", "local_path", "redacted", "without_login"]

_SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*://")
_HOST_AFTER_AT = re.compile(r"@[^/@]*[.:]")


def local_path(url: str) -> Path | None:
    """Returns the absolute path that a path or a `file:` address names, or None for a remote address."""
    parts = urlsplit(url)
    if parts.scheme == "file":
        return Path(unquote(parts.path)).absolute()
    return None if parts.scheme else Path(os.path.expanduser(url)).absolute()


def without_login(url: str) -> str:
    """Returns the same address without its user name and password. A message needs `redacted` instead."""
    parts = urlsplit(url)
    return parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl() if "@" in parts.netloc else url


def redacted(url: str) -> str:
    """Returns an address for a message, without its query and without anything before its last "@".

    A query may hold a token. A password that is not escaped may look like a host and a path.
    """
    if url.startswith(("/", "./", "../", "~", "file:")):
        return url
    scheme = match[0] if (match := _SCHEME.match(url)) else ""
    hidden, at, rest = url.removeprefix(scheme).rpartition("@")
    if "?" in hidden:
        return f"{scheme}***"
    return scheme + ("***@" if at and "/" in hidden else "") + rest.partition("?")[0]


def is_malformed(url: str) -> bool:
    """Tells whether an address has a bad host or port, or a login that would be taken for something else."""
    try:
        parts = urlsplit(url)
        _ = parts.port
    except ValueError:
        return True
    if parts.scheme == "file":
        return False
    if not _SCHEME.match(url):
        starts_like_login = "@" in url and re.match(r"[^/]*[:@]", url) is not None
        return starts_like_login and not os.path.exists(url)
    # A path may hold an "@", but in `https://me:123/4@example.org` the real host is the second one.
    is_plain_word = parts.hostname != "localhost" and not re.search(r"[.:]", parts.hostname or "")
    return is_plain_word and bool(_HOST_AFTER_AT.search(parts.path + parts.query + parts.fragment))
