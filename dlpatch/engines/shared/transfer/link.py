"""A TCP connection between two ranks, which carries messages and, by default, the blocks too."""

from __future__ import annotations

import os
import socket
import struct
from collections.abc import Callable, Iterable
from functools import cache
from itertools import islice
from typing import Any, Protocol, TypeVar

from pydantic import TypeAdapter, ValidationError

__all__ = ["TIMEOUT", "Link", "Tcp", "TransferError", "Transport"]

T = TypeVar("T")

#: Seconds without progress after which a transfer fails.
TIMEOUT = 20.0
_LENGTH = struct.Struct("!I")
_LONGEST_MESSAGE = 4 << 20
_BUFFERS_PER_CALL = min(os.sysconf("SC_IOV_MAX"), 1024)


class TransferError(OSError):
    """The blocks did not arrive, or are not those asked for."""


_adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)


class Link:
    """Every method blocks, and raises `OSError` on failure. A message is JSON, after its length."""

    def __init__(self, connected: socket.socket) -> None:
        self._socket = connected
        connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        # With Python's own timeout, each call would move only what the socket's buffer holds.
        connected.settimeout(None)
        for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
            limit = struct.pack("ll", int(TIMEOUT), int(TIMEOUT % 1 * 1e6))
            connected.setsockopt(socket.SOL_SOCKET, option, limit)

    def say(self, kind: Any, message: object) -> None:
        text = _adapter(kind).dump_json(message)
        self.send([memoryview(_LENGTH.pack(len(text)) + text)])

    def hear(self, kind: type[T]) -> T:
        (length,) = _LENGTH.unpack(self._bytes(_LENGTH.size))
        if not 0 < length <= _LONGEST_MESSAGE:
            raise TransferError("the peer does not speak dlpatch's protocol")
        try:
            message: T = _adapter(kind).validate_json(self._bytes(length))
        except ValidationError:
            raise TransferError("the peer speaks another release of dlpatch's protocol") from None
        return message

    def send(self, buffers: Iterable[memoryview]) -> None:
        _move(self._socket.sendmsg, buffers)

    def receive(self, buffers: Iterable[memoryview]) -> None:
        _move(lambda pending: self._socket.recvmsg_into(pending, 0, socket.MSG_WAITALL)[0], buffers)

    def _bytes(self, size: int) -> bytearray:
        buffer = bytearray(size)
        self.receive([memoryview(buffer)])
        return buffer


def _move(call: Callable[[list[memoryview]], int], buffers: Iterable[memoryview]) -> None:
    """Repeats a vectored send or receive until every buffer is done."""
    remaining, pending = iter(buffers), list[memoryview]()
    while pending := pending + list(islice(remaining, _BUFFERS_PER_CALL - len(pending))):
        try:
            moved = call(pending)
        except BlockingIOError:
            raise TransferError(f"the peer was silent for {TIMEOUT:g} seconds") from None
        if not moved:
            raise TransferError("the peer closed the connection")
        done = 0
        while done < len(pending) and moved >= len(pending[done]):
            moved -= len(pending[done])
            done += 1
        del pending[:done]
        if moved:
            pending[0] = pending[0][moved:]


class Transport(Protocol):
    """Moves bytes between the two ends of a link. The ends may cut them into different buffers."""

    name: str

    def send(self, link: Link, buffers: Iterable[memoryview]) -> None: ...

    def receive(self, link: Link, buffers: Iterable[memoryview]) -> None: ...


class Tcp:
    """The transport that needs nothing."""

    name = "TCP"

    def send(self, link: Link, buffers: Iterable[memoryview]) -> None:
        link.send(buffers)

    def receive(self, link: Link, buffers: Iterable[memoryview]) -> None:
        link.receive(buffers)
