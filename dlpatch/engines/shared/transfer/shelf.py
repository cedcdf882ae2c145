"""The blocks that one rank of a prefill node holds for their readers."""

from __future__ import annotations

import hmac
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from dlpatch.engines.shared.transfer import link
from dlpatch.engines.shared.transfer.blocks import Blocks
from dlpatch.engines.shared.transfer.link import TransferError
from dlpatch.engines.shared.transfer.messages import Ticket

__all__ = ["HOLD_SECONDS", "Shelf"]

#: Seconds for which a prefill's cache is held when nobody fetches or frees it.
HOLD_SECONDS = 60.0


@dataclass
class _Hold:
    request: str
    ticket: Ticket
    blocks: Blocks
    deadline: float
    readers: int = 0


class Shelf:
    """A `Holder` that never gives up blocks while they are being read. Serials must rise."""

    def __init__(self, seconds: float = HOLD_SECONDS) -> None:
        self._seconds = seconds
        self._holds: dict[int, _Hold] = {}
        self._newest = -1
        self._changed = threading.Condition()

    def hold(self, request: str, ticket: Ticket, blocks: Blocks) -> None:
        """Call it on the model's thread. A copy from the device on another would break graph capture."""
        readable = blocks if blocks.on_host else blocks.host_copy()
        with self._changed:
            self._holds[ticket.serial] = _Hold(request, ticket, readable, time.monotonic() + self._seconds)
            self._newest = ticket.serial
            self._changed.notify_all()

    def take_ended(self) -> set[str]:
        """Returns the requests whose blocks may be freed, each once."""
        with self._changed:
            now = time.monotonic()
            ended = [key for key, hold in self._holds.items() if hold.deadline <= now and not hold.readers]
            return {self._holds.pop(key).request for key in ended}

    @contextmanager
    def lend(self, ticket: Ticket) -> Iterator[Blocks]:
        with self._changed:
            hold = self._find(ticket)
            if hold.ticket.prompt != ticket.prompt:
                raise TransferError("the prefill node computed another prompt")
            hold.readers += 1
        try:
            yield hold.blocks
        finally:
            with self._changed:
                hold.readers -= 1

    def release(self, ticket: Ticket) -> None:
        with self._changed:
            self._find(ticket).deadline = 0

    def _find(self, ticket: Ticket) -> _Hold:
        # A ticket can reach its reader before this rank has begun the step that brings it.
        self._changed.wait_for(lambda: self._newest >= ticket.serial, link.TIMEOUT / 2)
        hold = self._holds.get(ticket.serial)
        is_known = hold and hmac.compare_digest(*(t.secret.encode() for t in (hold.ticket, ticket)))
        if hold is None or not is_known or hold.deadline <= time.monotonic():
            raise TransferError(
                "the prefill node does not hold this cache. It was fetched before, or waited for more than "
                f"{self._seconds:g} seconds, or the node has restarted"
            )
        return hold
