"""Finds a project's wheels on the user's package indexes."""

from __future__ import annotations

import contextlib
import platform
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import parse_qsl, unquote, urlsplit

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.tags import Tag, sys_tags
from packaging.utils import canonicalize_name, parse_wheel_filename
from packaging.version import Version

from dlpatch.base.cache_dir import digest
from dlpatch.env import logger
from dlpatch.errors import NetworkError, SourceError
from dlpatch.index.addresses import is_malformed, local_path, redacted, without_login
from dlpatch.index.settings import IndexSettings

if TYPE_CHECKING:
    from dlpatch.index.session import Session

__all__ = ["Index", "Link", "admits_this_python"]

_HASHES = ("sha512", "sha384", "sha256", "sha224", "sha1", "md5")


@dataclass(frozen=True)
class Link:
    """A link is one wheel on an index or in a folder."""

    url: str
    filename: str
    version: Version
    tags: frozenset[Tag]
    yanked: bool
    checksum: str | None = None  # such as `sha256=1f2e...`
    requires_python: str | None = None

    @property
    def local_path(self) -> Path | None:
        return local_path(self.url)

    @property
    def installs_here(self) -> bool:
        return admits_this_python(self.requires_python) and not self.tags.isdisjoint(sys_tags())


def admits_this_python(requires_python: str | None) -> bool:
    """Tells whether this Python is in the range. Like pip, it passes over a malformed one."""
    with contextlib.suppress(InvalidSpecifier):
        return SpecifierSet(requires_python or "").contains(
            platform.python_version().rstrip("+"), prereleases=True
        )
    return True


class Index:
    """This treats all the places that pip would look in as one index."""

    def __init__(self, settings: IndexSettings) -> None:
        """Raises SourceError for a malformed address, which pip and uv would print with its login."""
        for option, urls in (("an index", settings.indexes), ("find-links", settings.values("find-links"))):
            if any(map(is_malformed, urls)):
                raise SourceError(
                    f"The address of {option} in your pip or uv settings is malformed. It is not shown, "
                    "because it may hold a password. Write it as https://USER:PASSWORD@HOST/PATH, and "
                    "escape special characters in the login and the path, such as / as %2F and @ as %40."
                )
        self.settings = settings
        self._indexes = [without_login(url) for url in settings.indexes]
        self._find_links = [without_login(url) for url in settings.values("find-links")]
        self._wheels: dict[str, list[Link]] = {}

    def __str__(self) -> str:
        return ", ".join(map(redacted, self._indexes + self._find_links)) or "no index at all"

    @property
    def cache_key(self) -> str:
        """Returns a name that differs between sets of indexes, and stays when a password changes."""
        return digest(", ".join(self._indexes + self._find_links))

    @cached_property
    def session(self) -> Session:
        # It is imported only now, because a folder of wheels needs no HTTP library.
        from dlpatch.index.session import Session

        return Session(self.settings)

    def wheels(self, project: str) -> list[Link]:
        """Returns every wheel of a project. Raises NetworkError if there is none and an index is down."""
        name = canonicalize_name(project)
        if name not in self._wheels:
            links, failures = [], []
            for page in [*self._find_links, *(f"{index.rstrip('/')}/{name}/" for index in self._indexes)]:
                try:
                    links += self._wheels_on(page, name)
                except NetworkError as error:
                    failures.append(error)
            if failures and not links:
                raise failures[0]
            for failure in failures:
                logger.warning("%s", failure)
            self._wheels[name] = links
        return self._wheels[name]

    def wheel(self, project: str, version: Version | None) -> Link:
        """Returns the wheel to read a release from, by default the newest. Every host gets the same one."""
        links = self.wheels(project)
        if not links:
            raise SourceError(
                f"There is no wheel of {project!r} on {self}. Check the name and your index settings."
            )
        if version is None:
            version = max(links, key=lambda k: (not k.yanked, not k.version.is_prerelease, k.version)).version
        matching = [link for link in links if link.version == version]
        matching = matching or [link for link in links if Version(link.version.public) == version]
        if not matching:
            known = sorted({link.version for link in links})
            position = sum(other < version for other in known)
            nearest = ", ".join(map(str, known[max(position - 4, 0) : position + 4]))
            raise SourceError(
                f"{project} has no wheel of version {version} on {self}. The nearest versions are {nearest}."
            )
        return max(matching, key=lambda k: ("linux" in k.filename, "x86_64" in k.filename, k.filename))

    def _wheels_on(self, page: str, project: str) -> list[Link]:
        links = (_link(*file) for file in self._files(page))
        return [
            link for link in links if link and canonicalize_name(link.filename.partition("-")[0]) == project
        ]

    def _files(self, page: str) -> Iterator[tuple[str, bool, dict[str, str], str | None]]:
        """Yields each file's address, whether it is yanked, its hashes, and the Pythons that it is for."""
        folder = local_path(page)
        if folder and not folder.is_file() and not (folder / "index.html").exists():
            yield from ((file.as_uri(), False, {}, None) for file in sorted(folder.glob("*.whl")))
            return
        for file in self.session.files(page):
            hashes = dict(file.hashes or {}) | dict(parse_qsl(file.parsed.fragment))
            yield file.url_without_fragment, file.is_yanked, hashes, file.requires_python


def _link(url: str, is_yanked: bool, hashes: dict[str, str], requires_python: str | None) -> Link | None:
    # unearth's `filename` stops at the last "@" of the path, which may be in the name of a folder.
    filename = unquote(urlsplit(url).path).rpartition("/")[2]
    try:
        _, version, _, tags = parse_wheel_filename(filename)
    except ValueError:
        return None
    checksum = next((f"{name}={hashes[name].lower()}" for name in _HASHES if hashes.get(name)), None)
    return Link(url, filename, version, tags, is_yanked, checksum, requires_python)
