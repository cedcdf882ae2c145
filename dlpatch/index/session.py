"""Talks to package indexes through unearth, which supplies the logins and parses the pages.

Importing unearth is slow, and it patches httpx2, which engines use too. So this module is imported only when
an index must be asked, and never in an engine's process.
"""

import contextlib
import email.utils
import logging
import os
import re
import ssl
import time
import urllib.request
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import cast
from urllib.parse import urljoin, urlsplit

import httpx2
from unearth import Link, collector
from unearth.auth import MultiDomainBasicAuth
from unearth.fetchers import Fetcher, PyPIClient

from dlpatch.errors import NetworkError, SourceError
from dlpatch.index.addresses import local_path, redacted, without_login
from dlpatch.index.settings import IndexSettings

__all__ = ["Session"]

_PAGE_TYPES = "application/vnd.pypi.simple.v1+json, text/html;q=0.1"
_ATTEMPTS = 3
_DEFAULT_TIMEOUT = 30
_LONGEST_WAIT_SECONDS = 60
_YANKED_WITHOUT_VALUE = re.compile(r"(?<=\s)data-yanked(?=[\s/>])(?!\s*=)")

# Python would print unearth's warnings. They repeat our errors, and one can quote a line of ~/.netrc.
logging.getLogger("unearth").addHandler(logging.NullHandler())


class Session:
    """A session sends requests with the user's logins, certificates, proxy and time limit."""

    def __init__(self, settings: IndexSettings) -> None:
        self._settings = settings
        addresses = [*settings.indexes, *settings.values("find-links")]
        with_login = [_with_password(url) for url in addresses if url != without_login(url)]
        self._auth_by_host: dict[bytes, MultiDomainBasicAuth] = defaultdict(
            lambda: MultiDomainBasicAuth(prompting=False, index_urls=with_login)
        )

    def files(self, page: str) -> list[Link]:
        """Returns the files on a page or in a folder, or none if it does not exist. Raises SourceError."""
        try:
            path = local_path(page)
            return _local_files(path) if path else self._remote_files(page)
        except (ValueError, KeyError, TypeError, AttributeError):
            # The error may quote a link of the page, with its login.
            raise SourceError(
                f"{redacted(page)} is not a page of a package index. Check your index settings."
            ) from None
        except OSError as error:
            raise NetworkError(f"Cannot read {redacted(page)}: {error.strerror}.") from None

    @contextlib.contextmanager
    def get(self, url: str, headers: dict[str, str], missing_ok: bool = False) -> Iterator[httpx2.Response]:
        """Yields a response that is not read yet. Raises SourceError, also for a fault while it is read."""
        shown = redacted(url)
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
            # This error quotes a part of the address, which may be a part of its login.
            is_bad_address = any(isinstance(each, httpx2.InvalidURL) for each in (error, error.__context__))
            reason = "the address, or the one that it redirects to, is malformed" if is_bad_address else error
            raise NetworkError(
                f"Cannot reach {shown} ({reason}). Check the network and your index settings."
            ) from None

    def _remote_files(self, page: str) -> list[Link]:
        # unearth's own way to fetch a page turns every fault into a warning and an empty list.
        with self.get(page, {"Accept": _PAGE_TYPES}, missing_ok=True) as response:
            if not response.is_success:
                return []
            response.read()
        base, content_type = str(response.url), response.headers.get("Content-Type", "")
        if "json" in content_type:
            # unearth's parser would refuse the whole page for an upload time that it cannot read.
            return [
                Link(
                    urljoin(base, file["url"]),
                    yank_reason="" if file.get("yanked") else None,
                    requires_python=file.get("requires-python"),
                    hashes={name.lower(): str(value) for name, value in (file.get("hashes") or {}).items()},
                )
                for file in response.json()["files"]
            ]
        # unearth overlooks this attribute unless it has a value.
        html = _YANKED_WITHOUT_VALUE.sub('data-yanked=""', response.text).encode()
        return list(collector.parse_html_page(collector.IndexPage(Link(base), html, "utf-8", content_type)))

    def _send(self, url: str, headers: dict[str, str]) -> httpx2.Response:
        """Sends a request, and again after a server error, a rate limit or a lost connection."""
        # Each host has its own store of logins. After a redirect and a 401, unearth would remember the first
        # host's login for the second.
        auth = self._auth_by_host[httpx2.URL(url).netloc]

        def send() -> httpx2.Response:
            request = self._client.build_request("GET", url, headers=headers)
            return self._client.send(request, auth=auth, stream=True)

        for _ in range(_ATTEMPTS - 1):
            with contextlib.suppress(httpx2.ReadError, httpx2.WriteError, httpx2.RemoteProtocolError):
                response = send()
                if not response.is_server_error and response.status_code != httpx2.codes.TOO_MANY_REQUESTS:
                    return response
                response.close()
                time.sleep(_seconds_to_wait(response.headers.get("Retry-After", "")))
        return send()

    @cached_property
    def _client(self) -> httpx2.Client:
        with _reporting_bad_settings():
            timeout = float(self._settings.options.get("timeout", _DEFAULT_TIMEOUT))
        return httpx2.Client(
            transport=_Transport(self._settings),
            timeout=timeout,
            follow_redirects=True,
            headers={"User-Agent": "dlpatch"},
        )


class _Transport(httpx2.BaseTransport):
    """Chooses the proxy and the certificate check for each request, also for one that follows a redirect.

    httpx2 ignores NO_PROXY beside pip's `proxy`, and unearth's `trusted_hosts` would bypass the proxy.
    """

    def __init__(self, settings: IndexSettings) -> None:
        self._settings = settings
        self._transports: dict[tuple[bool, str | None], httpx2.HTTPTransport] = {}

    def handle_request(self, request: httpx2.Request) -> httpx2.Response:
        url = request.url
        names = {url.netloc.decode(), url.host}
        is_trusted = not names.isdisjoint(self._settings.values("trusted-host"))
        proxies = urllib.request.getproxies()
        proxy = self._settings.options.get("proxy") or proxies.get(url.scheme) or proxies.get("all")
        key = is_trusted, None if any(map(urllib.request.proxy_bypass, names)) else proxy
        if key not in self._transports:
            self._transports[key] = self._new_transport(*key)
        return self._transports[key].handle_request(request)

    def _new_transport(self, is_trusted: bool, proxy: str | None) -> httpx2.HTTPTransport:
        options = self._settings.options
        with _reporting_bad_settings():
            context = _tls_context(options.get("cert"), options.get("client-cert"), is_trusted)
        try:
            return httpx2.HTTPTransport(
                verify=context, proxy=f"http://{proxy}" if proxy and "://" not in proxy else proxy
            )
        except (ValueError, httpx2.InvalidURL):
            # The error quotes the proxy's address, which may hold a login.
            raise NetworkError(
                "Your proxy settings cannot be used. Check pip's `proxy` and the variables HTTP_PROXY, "
                "HTTPS_PROXY and ALL_PROXY. A proxy starts with http://, https:// or socks5://."
            ) from None


def _seconds_to_wait(retry_after: str) -> float:
    date = email.utils.parsedate_tz(retry_after)
    seconds = (
        email.utils.mktime_tz(date) - time.time()
        if date
        else int(retry_after)
        if retry_after.isdecimal()
        else 0
    )
    return min(max(seconds, 0), _LONGEST_WAIT_SECONDS)


@contextlib.contextmanager
def _reporting_bad_settings() -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise SourceError(
            f"The cert, client-cert or timeout in your index settings cannot be used ({error})."
        ) from error


def _local_files(path: Path) -> list[Link]:
    with PyPIClient(verify=False, trust_env=False) as client:  # It reads only `file:` addresses.
        fetcher = cast(Fetcher, client)
        return list(collector.collect_links_from_location(fetcher, Link.from_path(path), expand=True))


def _tls_context(certificates: str | None, own_certificate: str | None, is_trusted: bool) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if is_trusted:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    elif certificates:
        certificates = os.path.expanduser(certificates)
        context.load_verify_locations(**{"capath" if os.path.isdir(certificates) else "cafile": certificates})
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
