"""Moves cache blocks from one engine to another over TCP. All of it blocks, so it runs in threads.

A connection carries one pull. The reader sends the secret, a header and the block ids, all of fixed layout.
The owner answers with a status byte, the blocks region by region, and a second status byte that says whether
they were held until the end.
"""

from __future__ import annotations

import hmac
import os
import secrets
import socket
import socketserver
import struct
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from dlpatch.env import logger

__all__ = ["Blocks", "CacheServer", "Holder", "Peer", "TransferError", "pull"]


#: Seconds without progress after which a transfer fails.
TIMEOUT = 20.0
_SECRET_BYTES = 32
# Session, digest of the prompt, number of blocks.
_HEADER = struct.Struct("!q32sI")
_GRANTED, _REFUSED = b"\1", b"\0"
_BUFFERS_PER_CALL = min(os.sysconf("SC_IOV_MAX"), 64)


class TransferError(OSError):
    """The blocks did not arrive, or are not those asked for."""


@dataclass(frozen=True)
class Peer:
    host: str
    port: int
    secret: str


class Blocks:
    """Views a cache as regions, which are contiguous tensors whose first axis is the block."""

    def __init__(self, regions: Iterable[Tensor]) -> None:
        self.regions = [region for region in regions if region.numel()]
        self.count = len(self.regions[0])
        self.on_host = self.regions[0].is_cpu
        self._rows = [_rows(region) for region in self.regions] if self.on_host else []

    def layout(self) -> list[str]:
        return [f"{region.dtype}{list(region.shape[1:])}" for region in self.regions]

    def in_place(self, blocks: Sequence[int]) -> Iterable[memoryview]:
        """Returns the memory of these blocks of a host cache, with neighbouring blocks joined."""
        runs: list[list[int]] = []
        for block in blocks:
            if runs and runs[-1][1] == block:
                runs[-1][1] += 1
            else:
                runs.append([block, block + 1])
        return (view[start * size : stop * size] for view, size in self._rows for start, stop in runs)

    def read(self, blocks: Sequence[int]) -> Iterable[memoryview]:
        if self.on_host:
            return self.in_place(blocks)
        index = torch.tensor(blocks).to(self.regions[0].device)
        return (_rows(region.index_select(0, index).cpu())[0] for region in self.regions)

    def staging(self, count: int) -> Blocks:
        return Blocks(torch.empty(count, *r.shape[1:], dtype=r.dtype, device="cpu") for r in self.regions)


def _rows(region: Tensor) -> tuple[memoryview, int]:
    view = region.view(-1).view(torch.uint8).numpy().data
    return view, len(view) // len(region)


def _move(call: Callable[[list[memoryview]], int], buffers: Iterable[memoryview]) -> None:
    """Repeats a vectored send or receive until every buffer is done."""
    remaining, pending = iter(buffers), list[memoryview]()
    while pending := pending + list(islice(remaining, _BUFFERS_PER_CALL - len(pending))):
        moved = call(pending)
        if not moved:
            raise TransferError("the peer closed the connection")
        done = 0
        while done < len(pending) and moved >= len(pending[done]):
            moved -= len(pending[done])
            done += 1
        del pending[:done]
        if moved:
            pending[0] = pending[0][moved:]


def _receive_into(link: socket.socket, buffers: Iterable[memoryview]) -> None:
    _move(lambda pending: link.recvmsg_into(pending)[0], buffers)


def _receive(link: socket.socket, size: int) -> bytes:
    buffer = bytearray(size)
    _receive_into(link, [memoryview(buffer)] if size else [])
    return bytes(buffer)


def pull(peer: Peer, session: int, digest: bytes, blocks: Sequence[int], into: Iterable[memoryview]) -> None:
    """Fills `into` with the peer's `blocks`. Raises `OSError` on failure, perhaps after writing a part."""
    with socket.create_connection((peer.host, peer.port), TIMEOUT) as link:
        header = _HEADER.pack(session, digest, len(blocks))
        link.sendall(bytes.fromhex(peer.secret) + header + np.array(blocks, ">i8").tobytes())
        if _receive(link, 1) != _GRANTED:
            raise TransferError("the peer does not hold these blocks for this prompt")
        _receive_into(link, into)
        if _receive(link, 1) != _GRANTED:
            raise TransferError("the peer freed the blocks while it sent them")


class Holder(Protocol):
    """Owns the cache. Both methods are called from the server's threads."""

    def holds(self, session: int, digest: bytes, blocks: Sequence[int]) -> bool: ...

    def release(self, session: int) -> None: ...


class CacheServer(socketserver.ThreadingTCPServer):
    """Serves held blocks to peers that send a secret from `invite`. It runs until `close`."""

    daemon_threads = allow_reuse_address = True
    request_queue_size = socket.SOMAXCONN

    def __init__(self, host: str, port: int, cache: Blocks, holder: Holder) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        super().__init__((host, port), socketserver.BaseRequestHandler)
        self._cache, self._holder = cache, holder
        self._secrets: dict[str, bytes] = {}
        threading.Thread(target=self.serve_forever, name="dlpatch-cache-server", daemon=True).start()

    def invite(self, name: str) -> Peer:
        """Returns the address and a new secret for the peer `name`. Its earlier secret stops working."""
        self._secrets[name] = secrets.token_bytes(_SECRET_BYTES)
        return Peer(str(self.server_address[0]), self.server_address[1], self._secrets[name].hex())

    def forget(self, name: str) -> None:
        self._secrets.pop(name, None)

    def close(self) -> None:
        self.shutdown()
        self.server_close()

    def finish_request(self, request: Any, client_address: Any) -> None:
        request.settimeout(TIMEOUT)
        request.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        try:
            self._serve(request)
        except OSError as error:
            logger.warning("No cache was sent to %s: %s.", client_address[0], error)

    def _serve(self, link: socket.socket) -> None:
        received = _receive(link, _SECRET_BYTES)
        if not any(hmac.compare_digest(received, secret) for secret in list(self._secrets.values())):
            raise TransferError("it did not send the secret")
        session, digest, count = _HEADER.unpack(_receive(link, _HEADER.size))
        if count > self._cache.count:
            raise TransferError("it asked for more blocks than the cache has")
        blocks = np.frombuffer(_receive(link, 8 * count), ">i8").tolist()
        try:
            inside = all(0 <= block < self._cache.count for block in blocks)
            if not (inside and self._holder.holds(session, digest, blocks)):
                link.sendall(_REFUSED)
                raise TransferError(f"session {session} does not hold the blocks that it asked for")
            link.sendall(_GRANTED)
            _move(link.sendmsg, self._cache.read(blocks))
            link.sendall(_GRANTED if self._holder.holds(session, digest, blocks) else _REFUSED)
        finally:
            self._holder.release(session)
