"""Talks to package indexes through unearth, which supplies the logins and parses the pages.

Importing unearth is slow, and it patches httpx2, which engines use too. So this module is imported only when
an index must be asked, and never in an engine's process.
"""

import contextlib
import logging
import ssl
from collections.abc import Iterator
from pathlib import Path
from typing import cast
from urllib.parse import urlsplit

import httpx2
from unearth import Link, collector
from unearth.auth import MultiDomainBasicAuth
from unearth.fetchers import Fetcher, PyPIClient

from dlpatch.errors import NetworkError, SourceError
from dlpatch.index.addresses import local_path, without_login
from dlpatch.index.settings import IndexSettings

__all__ = ["Session"]

_PAGE_TYPES = "application/vnd.pypi.simple.v1+json, text/html;q=0.1"
_ATTEMPTS = 3
_DEFAULT_TIMEOUT = 30

# Python would print unearth's warnings. They repeat our errors, and one can quote a line of ~/.netrc.
logging.getLogger("unearth").addHandler(logging.NullHandler())


class Session:
    """A session sends requests with the user's logins, certificates, proxy and time limit."""

    def __init__(self, settings: IndexSettings) -> None:
        self._settings = settings
        addresses = [*settings.indexes, *settings.values("find-links")]
        with_login = [_with_password(url) for url in addresses if url != without_login(url)]
        self._auth = MultiDomainBasicAuth(prompting=False, index_urls=with_login)
        self._clients: dict[bool, PyPIClient] = {}

    def files(self, page: str) -> list[Link]:
        """Returns the files on a page or in a folder, or none if it does not exist. Raises SourceError."""
        try:
            path = local_path(page)
            return _local_files(path) if path else self._remote_files(page)
        except (ValueError, TypeError, AttributeError) as error:
            raise SourceError(
                f"{page} is not a page of a package index ({error}). Check your index settings."
            ) from error

    @contextlib.contextmanager
    def get(self, url: str, headers: dict[str, str], missing_ok: bool = False) -> Iterator[httpx2.Response]:
        """Yields a response that is not read yet. Raises SourceError, also for a fault while it is read."""
        shown = without_login(url)
        try:
            with contextlib.closing(self._send(url, headers)) as response:
                is_missing = response.status_code == httpx2.codes.NOT_FOUND
                if not response.is_success and not (is_missing and missing_ok):
                    raise (SourceError if is_missing else NetworkError)(
                        f"{shown} answered {response.status_code} {response.reason_phrase}. "
                        "Check your index settings."
                    )
                yield response
        except (httpx2.HTTPError, httpx2.InvalidURL, ssl.SSLError) as error:
            raise NetworkError(
                f"Cannot reach {shown} ({error}). Check the network and your index settings."
            ) from error

    def _remote_files(self, page: str) -> list[Link]:
        # unearth's own way to fetch a page turns every fault into a warning and an empty list.
        with self.get(page, {"Accept": _PAGE_TYPES}, missing_ok=True) as response:
            if not response.is_success:
                return []
            response.read()
        content_type = response.headers.get("Content-Type", "")
        parse = collector.parse_json_response if "json" in content_type else collector.parse_html_page
        content = collector.IndexPage(Link(str(response.url)), response.text.encode(), "utf-8", content_type)
        return list(parse(content))

    def _send(self, url: str, headers: dict[str, str]) -> httpx2.Response:
        """Sends a request, and again after a server error or a lost connection. unearth does not retry."""
        client = self._client(url)
        for _ in range(_ATTEMPTS - 1):
            with contextlib.suppress(httpx2.ReadError, httpx2.WriteError, httpx2.RemoteProtocolError):
                response = client.send(client.build_request("GET", url, headers=headers), stream=True)
                if not response.is_server_error:
                    return response
                response.close()
        return client.send(client.build_request("GET", url, headers=headers), stream=True)

    def _client(self, url: str) -> PyPIClient:
        # Trusted hosts get a client of their own, because unearth's `trusted_hosts` would bypass the proxy.
        parts = urlsplit(without_login(url))
        is_trusted = not {parts.netloc, parts.hostname}.isdisjoint(self._settings.values("trusted-host"))
        if is_trusted not in self._clients:
            self._clients[is_trusted] = self._new_client(is_trusted)
        return self._clients[is_trusted]

    def _new_client(self, is_trusted: bool) -> PyPIClient:
        options = self._settings.options
        try:
            context = _tls_context(options.get("cert"), options.get("client-cert"), is_trusted)
            timeout = float(options.get("timeout", _DEFAULT_TIMEOUT))
        except (OSError, ValueError) as error:
            raise SourceError(
                f"The cert, client-cert or timeout in your index settings cannot be used ({error})."
            ) from error
        proxy = options.get("proxy")
        try:
            return PyPIClient(
                auth=self._auth,
                verify=context,
                timeout=timeout,
                proxy=f"http://{proxy}" if proxy and "://" not in proxy else proxy,
                follow_redirects=True,
                headers={"User-Agent": "dlpatch"},
            )
        except (ValueError, httpx2.InvalidURL):
            # The error quotes the proxy's address, which may hold a login.
            raise NetworkError(
                "Your proxy settings cannot be used. Check pip's `proxy` and the variables HTTP_PROXY, "
                "HTTPS_PROXY, ALL_PROXY and NO_PROXY. A proxy starts with http://, https:// or socks5://."
            ) from None


def _local_files(path: Path) -> list[Link]:
    try:
        with PyPIClient(verify=False, trust_env=False) as client:  # It reads only `file:` addresses.
            fetcher = cast(Fetcher, client)
            return list(collector.collect_links_from_location(fetcher, Link.from_path(path), expand=True))
    except OSError as error:
        raise NetworkError(f"Cannot read {path}: {error.strerror}.") from error


def _tls_context(certificates: str | None, own_certificate: str | None, is_trusted: bool) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if is_trusted:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    elif certificates:
        context.load_verify_locations(certificates)
    else:
        context.load_default_certs()
    if own_certificate:
        context.load_cert_chain(own_certificate)
    return context


def _with_password(url: str) -> str:
    """Gives a login that is only a token an empty password, without which unearth would not send it."""
    parts = urlsplit(url)
    login, _, host = parts.netloc.rpartition("@")
    return url if ":" in login else parts._replace(netloc=f"{login}:@{host}").geturl()
