"""The transport through Mooncake's transfer engine.

Mooncake gives its registered memory to anyone who asks, and a read that has timed out may still write. So it
never sees a cache: the bytes pass through a few buffers on the host.
"""

from __future__ import annotations

import queue
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from dlpatch.engines.shared.transfer import link as links
from dlpatch.engines.shared.transfer.link import Link, TransferError
from dlpatch.env import logger
from dlpatch.errors import ConfigurationError, UnsupportedError

__all__ = ["Mooncake"]

_BUFFERS, _BUFFER_BYTES = 8, 16 << 20


@dataclass(frozen=True)
class _Chunk:
    """Where the reader finds the next bytes. One without any ends the series."""

    engine: str = ""
    address: int = 0
    size: int = 0


class Mooncake:
    """A `Transport`. `protocol` and `devices` are Mooncake's own words, such as "rdma" and "mlx5_0"."""

    name = "Mooncake"

    def __init__(self, host: str, protocol: str, devices: str) -> None:
        try:
            from mooncake.engine import TransferEngine
        except ImportError as error:
            raise UnsupportedError(
                f"The options name Mooncake, whose transfer engine cannot be imported ({error}). Install "
                "mooncake-transfer-engine-non-cuda, or its build for your device, with libibverbs. Or choose "
                "dlpatch's TCP transport, which needs nothing."
            ) from None
        self._engine = TransferEngine()
        if self._engine.initialize(host, "P2PHANDSHAKE", protocol, devices):
            raise ConfigurationError(f"Mooncake did not start at {host} with the protocol {protocol}.")
        self._endpoint = f"{f'[{host}]' if ':' in host else host}:{self._engine.get_rpc_port()}"
        logger.warning(
            "Mooncake listens on every interface, whatever address it is given, and asks for no secret. "
            "Keep this host's other networks away from it with a firewall."
        )
        self._free: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._retired: list[Any] = []
        for _ in range(_BUFFERS):
            self._add_buffer()

    def send(self, link: Link, buffers: Iterable[memoryview]) -> None:
        with self._borrowed() as room:
            for size in _fill(room.data, buffers):
                link.say(_Chunk, _Chunk(self._endpoint, room.ctypes.data, size))
                link.hear(bool)
        link.say(_Chunk, _Chunk())

    def receive(self, link: Link, buffers: Iterable[memoryview]) -> None:
        targets, target = iter(buffers), memoryview(b"")
        while (chunk := link.hear(_Chunk)).size:
            with self._borrowed() as room:
                self._read(chunk, room)
                link.say(bool, True)
                arrived = room.data[: chunk.size]
                while arrived:
                    if not (target := target or next(targets, target)):
                        raise TransferError("the peer sent more than was asked for")
                    size = min(len(arrived), len(target))
                    _copy(target[:size], arrived[:size])
                    target, arrived = target[size:], arrived[size:]
        if target or next(targets, target):
            raise TransferError("the peer sent less than was asked for")

    def _read(self, chunk: _Chunk, room: Any) -> None:
        if not (0 < chunk.size <= len(room) and 0 < chunk.address < 2**63):
            raise TransferError("the peer named no memory")
        if self._engine.transfer_sync_read(chunk.engine, room.ctypes.data, chunk.address, chunk.size):
            self._retired.append(room)
            raise TransferError(f"Mooncake could not read from {chunk.engine}")

    @contextmanager
    def _borrowed(self) -> Iterator[Any]:
        try:
            room = self._free.get(timeout=links.TIMEOUT)
        except queue.Empty:
            raise TransferError("all of Mooncake's buffers are in use") from None
        try:
            yield room
        finally:
            if any(room is each for each in self._retired):
                self._add_buffer()
            else:
                self._free.put(room)

    def _add_buffer(self) -> None:
        room = np.empty(_BUFFER_BYTES, np.uint8)
        if self._engine.register_memory(room.ctypes.data, len(room)):
            raise TransferError("Mooncake could not register a buffer")
        self._free.put(room)


def _copy(target: memoryview, source: memoryview) -> None:
    # numpy lets the model's thread run meanwhile.
    np.copyto(np.frombuffer(target, np.uint8), np.frombuffer(source, np.uint8))


def _fill(room: memoryview, buffers: Iterable[memoryview]) -> Iterator[int]:
    """Copies the buffers into `room`, and yields how much it holds whenever it is full, and at the end."""
    used = 0
    for rest in buffers:
        while rest:
            size = min(len(rest), len(room) - used)
            _copy(room[used : used + size], rest[:size])
            rest, used = rest[size:], used + size
            if used == len(room):
                yield used
                used = 0
    if used:
        yield used
