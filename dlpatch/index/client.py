"""Finding a project's wheels on the user's package indexes."""

import base64
import contextlib
import http.client
import json
import netrc
import ssl
import urllib.error
import urllib.request
from collections.abc import Iterator
from dataclasses import dataclass
from html.parser import HTMLParser
from pathlib import Path
from urllib.parse import unquote, urldefrag, urljoin, urlsplit

from packaging.tags import Tag, sys_tags
from packaging.utils import canonicalize_name, parse_wheel_filename
from packaging.version import Version

from dlpatch.env import logger
from dlpatch.errors import NetworkError, SourceError
from dlpatch.index.settings import IndexSettings

__all__ = ["Index", "Link", "NotFound"]

_PAGE_TYPES = "application/vnd.pypi.simple.v1+json, text/html;q=0.1"
_ATTEMPTS = 3
_NETWORK_FAULTS = (
    urllib.error.URLError,
    http.client.HTTPException,
    ssl.SSLError,
    ConnectionError,
    TimeoutError,
)


@dataclass(frozen=True)
class Link:
    url: str
    filename: str
    version: Version
    tags: frozenset[Tag]
    yanked: bool

    @property
    def local_path(self) -> Path | None:
        return _local_path(self.url)

    @property
    def installs_here(self) -> bool:
        return not self.tags.isdisjoint(sys_tags())


class NotFound(SourceError):
    """The server has nothing at an address."""


class Index:
    """All the places that pip would look in, as one."""

    def __init__(self, settings: IndexSettings) -> None:
        self.settings = settings
        self._logins: dict[str | None, str] = {}
        self._openers: dict[bool, urllib.request.OpenerDirector] = {}
        self._indexes = [self._take_login(url) for url in settings.indexes]
        self._find_links = [self._take_login(url) for url in settings.values("find-links")]
        self._wheels: dict[str, list[Link]] = {}

    def __str__(self) -> str:
        return ", ".join(self._indexes + self._find_links) or "no index at all"

    def wheels(self, project: str) -> list[Link]:
        """Every wheel of a project. Raises NetworkError if there is none and an index does not answer."""
        name = canonicalize_name(project)
        if name not in self._wheels:
            pages = [*self._find_links, *(f"{index.rstrip('/')}/{name}/" for index in self._indexes)]
            links, failures = [], []
            for page in pages:
                try:
                    links += [link for url, yanked in self._files(page) if (link := _link(name, url, yanked))]
                except NetworkError as error:
                    failures.append(error)
            if failures and not links:
                raise failures[0]
            for failure in failures:
                logger.warning("%s", failure)
            self._wheels[name] = links
        return self._wheels[name]

    def wheel(self, project: str, version: Version | None) -> Link:
        """The wheel to read a release from (None: the newest), the same one on every host."""
        links = self.wheels(project)
        if not links:
            raise SourceError(f"no wheel of {project!r} is on {self}; check the name and your index settings")
        if version is None:
            version = max(links, key=lambda k: (not k.yanked, not k.version.is_prerelease, k.version)).version
        matching = [link for link in links if link.version == version]
        matching = matching or [link for link in links if Version(link.version.public) == version]
        if not matching:
            known = sorted({link.version for link in links})
            position = sum(other < version for other in known)
            nearest = ", ".join(map(str, known[max(position - 4, 0) : position + 4]))
            raise SourceError(f"{project} has no wheel of version {version} on {self}; nearest: {nearest}")
        return max(matching, key=lambda k: ("linux" in k.filename, "x86_64" in k.filename, k.filename))

    @contextlib.contextmanager
    def get(self, url: str, headers: dict[str, str]) -> Iterator[http.client.HTTPResponse]:
        """Raises NotFound or NetworkError, also for what goes wrong while the response is read."""
        try:
            with self._open(url, headers) as response:
                yield response
        except urllib.error.HTTPError as error:
            kind = NotFound if error.code == 404 else NetworkError
            raise kind(f"{url} answered {error.code} {error.reason}; check your index settings") from error
        except _NETWORK_FAULTS as error:
            reason = getattr(error, "reason", error)
            raise NetworkError(
                f"cannot reach {url} ({reason}); check the network and your index settings"
            ) from error

    def _open(self, url: str, headers: dict[str, str], attempts: int = _ATTEMPTS) -> http.client.HTTPResponse:
        parts = urlsplit(url)
        request = urllib.request.Request(url, headers={"User-Agent": "dlpatch", **headers})
        if login := self._logins.get(parts.netloc) or _netrc_login(parts.hostname or ""):
            request.add_unredirected_header(
                "Authorization", f"Basic {base64.b64encode(login.encode()).decode()}"
            )
        trusted = not {parts.netloc, parts.hostname}.isdisjoint(self.settings.values("trusted-host"))
        try:
            opener, timeout = self._opener(trusted), float(self.settings.options.get("timeout", 30))
        except (OSError, ValueError) as error:
            raise SourceError(
                f"the cert, client-cert or timeout in your index settings is unusable: {error}"
            ) from error
        try:
            response: http.client.HTTPResponse = opener.open(request, timeout=timeout)
        except (urllib.error.HTTPError, ConnectionResetError) as error:
            if attempts == 1 or getattr(error, "code", 500) < 500:
                raise
            return self._open(url, headers, attempts - 1)
        return response

    def _opener(self, trusted: bool) -> urllib.request.OpenerDirector:
        if trusted not in self._openers:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            if trusted:
                context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
            elif certificates := self.settings.options.get("cert"):
                context.load_verify_locations(certificates)
            else:
                context.load_default_certs()
            if own_certificate := self.settings.options.get("client-cert"):
                context.load_cert_chain(own_certificate)
            proxy = self.settings.options.get("proxy")
            self._openers[trusted] = urllib.request.build_opener(
                urllib.request.HTTPSHandler(context=context),
                urllib.request.ProxyHandler({"http": proxy, "https": proxy} if proxy else None),
            )
        return self._openers[trusted]

    def _take_login(self, url: str) -> str:
        """Keep a password out of the address, and so out of messages."""
        parts = urlsplit(url)
        login, at, host = parts.netloc.rpartition("@")
        if not at:
            return url
        self._logins[host] = unquote(login if ":" in login else f"{login}:")
        return parts._replace(netloc=host).geturl()

    def _files(self, page: str) -> list[tuple[str, bool]]:
        """The address of each file on a page or in a folder, and whether it is yanked."""
        if path := _local_path(page):
            listing = path / "index.html" if path.is_dir() else path
            if listing.suffix == ".html" and listing.is_file():
                return _anchors(listing.absolute().as_uri(), listing.read_text(encoding="utf-8"))
            return [(file.absolute().as_uri(), False) for file in (path, *path.glob("*.whl"))]
        try:
            with self.get(page, {"Accept": _PAGE_TYPES}) as response:
                text, base = response.read().decode(errors="replace"), response.url
                if "json" not in response.headers.get_content_type():
                    return _anchors(base, text)
            return [(urljoin(base, f["url"]), bool(f.get("yanked"))) for f in json.loads(text)["files"]]
        except NotFound:
            return []
        except (ValueError, KeyError, TypeError) as error:
            raise SourceError(f"{page} is not a page of a package index ({error})") from error


class _Anchors(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.found: list[dict[str, str | None]] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag == "a":
            self.found.append(dict(attrs))


def _anchors(base: str, html: str) -> list[tuple[str, bool]]:
    parser = _Anchors()
    parser.feed(html)
    return [(urljoin(base, anchor.get("href")), "data-yanked" in anchor) for anchor in parser.found]


def _link(project: str, url: str, yanked: bool) -> Link | None:
    filename = unquote(urlsplit(url).path).rpartition("/")[2]
    try:
        name, version, _, tags = parse_wheel_filename(filename)
    except ValueError:
        return None
    return Link(urldefrag(url).url, filename, version, tags, yanked) if name == project else None


def _local_path(url: str) -> Path | None:
    parts = urlsplit(url)
    if parts.scheme == "file":
        return Path(urllib.request.url2pathname(parts.path))
    return None if parts.scheme else Path(url).expanduser()


def _netrc_login(host: str) -> str | None:
    try:
        entry = netrc.netrc().authenticators(host)
    except (OSError, netrc.NetrcParseError):
        return None
    return f"{entry[0]}:{entry[2]}" if entry else None
