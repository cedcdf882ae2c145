"""How the notice of a prefill's end reaches the decode node, which depends on the proxy in front."""

from __future__ import annotations

import http.client
import socket
import socketserver
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import closing, contextmanager
from dataclasses import asdict
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from pydantic import TypeAdapter

from dlpatch.engines.shared.transfer import link as links
from dlpatch.engines.shared.transfer.link import Link, TransferError
from dlpatch.engines.shared.transfer.messages import Address
from dlpatch.engines.vllm.disaggregation.orders import Notice, Offer
from dlpatch.engines.vllm.disaggregation.settings import own_address
from dlpatch.env import TRANSPORT_ADDRESS, logger
from dlpatch.errors import ConfigurationError

if TYPE_CHECKING:
    from vllm.config import VllmConfig

__all__ = ["Listener", "Proxy", "Tell", "call", "in_background", "ready", "request_url"]

#: Passes a notice on. It returns the `kv_transfer_params` of the prefill node's answer.
Tell = Callable[[Notice], dict[str, Any] | None]

_OFFERS = TypeAdapter(Offer)
_LONGEST_BODY = 4 << 20


class Proxy:
    """One that asks the prefill node first, and passes its answer on. No method may block the scheduler.

    `prompt` is the hash of a request's prompt, which is the same on both nodes.
    """

    def __init__(self, config: VllmConfig) -> None:
        pass

    def announce(self, request: str, params: dict[str, Any], prompt: str) -> Tell | None:
        """Call it when a prefill arrives. Returns None if no decode node will wait for it."""
        return _in_the_answer

    def expect(self, request: str, params: dict[str, Any], prompt: str) -> Future[Notice]:
        """Call it on the decode node. Raises `ValidationError` for the parameters of another proxy."""
        return ready(Notice(_OFFERS.validate_python(params)))

    def close(self) -> None:
        pass


def _in_the_answer(notice: Notice) -> dict[str, Any] | None:
    if notice.offer is None:
        return None
    return {"do_remote_prefill": True, "do_remote_decode": False, **asdict(notice.offer)}


def ready(notice: Notice) -> Future[Notice]:
    future: Future[Notice] = Future()
    future.set_result(notice)
    return future


def in_background(work: Callable[[], object]) -> None:
    """A pool would make a request wait behind those whose prefill node has stalled."""
    threading.Thread(target=work, name="dlpatch-cache-notice", daemon=True).start()


class Listener(socketserver.ThreadingTCPServer):
    """Answers the other nodes' schedulers, on a free port of this node's own address."""

    daemon_threads = True
    request_queue_size = socket.SOMAXCONN

    def __init__(self, answer: Callable[[Link], None]) -> None:
        host, self._answer = own_address().host, answer
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            super().__init__((host, 0), socketserver.BaseRequestHandler)
        except OSError as error:
            raise ConfigurationError(
                f"This node cannot listen at {host}: {error}. "
                f"Name an address of this host in {TRANSPORT_ADDRESS.name}."
            ) from None
        self.address = Address(str(self.server_address[0]), self.server_address[1])
        in_background(lambda: self.serve_forever(0.1))

    def finish_request(self, request: Any, client_address: Any) -> None:
        try:
            self._answer(Link(request))
        except OSError as error:
            logger.warning("A call from %s was not answered: %s.", client_address[0], error)

    def close(self) -> None:
        self.shutdown()
        self.server_close()


@contextmanager
def call(address: Address) -> Iterator[Link]:
    """Connects to a `Listener`. Raises `OSError` on failure."""
    try:
        connected = socket.create_connection(address, links.TIMEOUT)
    except (OverflowError, ValueError) as error:
        raise TransferError(f"{address} is no address ({error})") from None
    with connected:
        yield Link(connected)


def request_url(url: str, seconds: float, json: bytes | None = None) -> bytes:
    """Gets a URL, or posts to it, past any HTTP proxy. Raises `OSError` unless the status is 200."""
    try:
        parts = urlsplit(url)
        if parts.scheme != "http" or not parts.hostname:
            raise ValueError("it is no http:// address")
        with closing(http.client.HTTPConnection(parts.hostname, parts.port or 80, links.TIMEOUT)) as server:
            server.connect()
            server.sock.settimeout(seconds)
            server.request("POST" if json else "GET", parts.path, json, {"Content-Type": "application/json"})
            answer = server.getresponse()
            body = answer.read(_LONGEST_BODY)
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise TransferError(f"{url} did not answer: {error}") from error
    if answer.status != http.HTTPStatus.OK:
        raise TransferError(f"{url} answered with the status {answer.status}")
    return body
