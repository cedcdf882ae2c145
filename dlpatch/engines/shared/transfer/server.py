"""The prefill node's end: each rank serves the blocks that it holds."""

from __future__ import annotations

import socket
import socketserver
import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from itertools import chain
from typing import Any, Protocol
from urllib.parse import urlparse

from dlpatch.engines.shared.resources import loopback
from dlpatch.engines.shared.transfer.blocks import Blocks, Part
from dlpatch.engines.shared.transfer.link import Link, TransferError, Transport
from dlpatch.engines.shared.transfer.messages import Address, Answer, Call, Node, Ticket
from dlpatch.env import TRANSPORT_ADDRESS, logger
from dlpatch.errors import ConfigurationError

__all__ = ["CacheServer", "Holder", "listening_address"]


def listening_address(default_host: str | None = None) -> Address:
    text = TRANSPORT_ADDRESS.text()
    try:
        given = urlparse(f"//{text or ''}")
        return Address(given.hostname or default_host or loopback.ADDRESS, given.port or 0)
    except ValueError:
        raise ConfigurationError(
            f"{TRANSPORT_ADDRESS.name} is {text!r}, which is no address. Set it to HOST or HOST:PORT."
        ) from None


class Holder(Protocol):
    """Owns the blocks. Both methods run in the server's threads, and refuse with `TransferError`."""

    def lend(self, ticket: Ticket) -> AbstractContextManager[Blocks]:
        """Gives blocks in the host's memory."""

    def release(self, ticket: Ticket) -> None: ...


class CacheServer(socketserver.ThreadingTCPServer):
    """Listens on that address alone, until `close`. Raises `ConfigurationError` if it cannot."""

    daemon_threads = allow_reuse_address = True
    request_queue_size = socket.SOMAXCONN

    def __init__(self, address: Address, node: Node, holder: Holder, transport: Transport) -> None:
        self.address_family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        try:
            super().__init__(address, socketserver.BaseRequestHandler)
        except (OSError, OverflowError) as error:
            raise ConfigurationError(
                f"The cache cannot be served at {address.host}, port {address.port}: {error}. "
                f"Name an address of this host and a free port in {TRANSPORT_ADDRESS.name}."
            ) from None
        self.address = Address(str(self.server_address[0]), self.server_address[1])
        self._node, self._holder, self._transport = node, holder, transport
        threading.Thread(
            target=self.serve_forever, args=(0.1,), name="dlpatch-cache-server", daemon=True
        ).start()

    def close(self) -> None:
        self.shutdown()
        self.server_close()

    def finish_request(self, request: Any, client_address: Any) -> None:
        try:
            self._serve(Link(request))
        except OSError as error:
            logger.warning("No cache was sent to %s: %s.", client_address[0], error)

    def _serve(self, link: Link) -> None:
        call = link.hear(Call)
        try:
            if call.releases:
                self._holder.release(call.ticket)
            else:
                with self._holder.lend(call.ticket) as blocks:
                    link.say(Answer, Answer(node=self._node))
                    parts = link.hear(list[Part])
                    if not all(map(blocks.has, parts)):
                        raise TransferError("the prefill node does not hold all blocks that were asked for")
                    link.say(Answer, Answer())
                    self._send(link, blocks, parts)
        except TransferError as error:
            with suppress(OSError):
                link.say(Answer, Answer(refusal=str(error)))
            # A cancelled request may be released twice, or after its time.
            if not call.releases:
                raise
        else:
            link.say(Answer, Answer())

    def _send(self, link: Link, blocks: Blocks, parts: Sequence[Part]) -> None:
        def buffers(part: Part) -> Iterator[memoryview]:
            yield from blocks.memory(part) if blocks.is_contiguous(part) else [blocks.gather(part)]

        try:
            for batch in blocks.batches(parts):
                self._transport.send(link, chain.from_iterable(map(buffers, parts[batch])))
        except TransferError as error:
            # No refusal may follow, since the reader would take it for values.
            raise OSError(str(error)) from None
