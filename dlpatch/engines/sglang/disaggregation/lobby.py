"""The prefill node's bootstrap port, where decode ranks meet the requests that they are waiting for."""

from __future__ import annotations

import socket
import socketserver
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from dlpatch.engines.sglang.disaggregation.meeting import BEAT, Knock, Offer, Progress, Reply, meeting_seconds
from dlpatch.engines.shared.transfer.link import Link, TransferError
from dlpatch.engines.shared.transfer.messages import Address, Node
from dlpatch.errors import ConfigurationError

__all__ = ["Lobby", "Room"]


@dataclass
class Room:
    """What the first rank knows about one request."""

    prompt: str
    #: The knock of the decode node that has the room.
    first: Knock | None = None
    progress: dict[int, Progress] = field(default_factory=dict)
    offer: Offer | None = None
    failure: str = ""

    def has_all(self, *among: Progress) -> bool:
        """Tells whether every rank of the decode node is at one of these points."""
        count = sum(each in among for each in list(self.progress.values()))
        return self.first is not None and count == self.first.node.rank.of


class Lobby(socketserver.ThreadingTCPServer):
    """Listens on that address alone. Raises `ConfigurationError` if it cannot."""

    daemon_threads = allow_reuse_address = True
    request_queue_size = socket.SOMAXCONN

    def __init__(self, address: Address, node: Node) -> None:
        self.address_family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        try:
            super().__init__(address, socketserver.BaseRequestHandler)
        except (OSError, OverflowError) as error:
            raise ConfigurationError(
                f"The prefill node cannot listen at {address.host}, port {address.port}: {error}. "
                "Name a free port in `--disaggregation-bootstrap-port`, and give it to the router too."
            ) from None
        self._node = node
        self._rooms: dict[int, Room] = {}
        self._changed = threading.Condition()
        threading.Thread(target=self.serve_forever, name="dlpatch-lobby", daemon=True).start()

    def open(self, number: int, prompt: str) -> Room:
        room = Room(prompt)
        with self._changed:
            if self._rooms.setdefault(number, room) is not room:
                room.failure = "another request has the same `bootstrap_room`"
            self._changed.notify_all()
        return room

    def post(self, room: Room, offer: Offer) -> None:
        with self._changed:
            room.offer = offer
            self._changed.notify_all()

    def close(self, number: int, room: Room, reason: str) -> None:
        """Ends the room. A decode rank that is still in it hears the reason."""
        with self._changed:
            room.failure = room.failure or reason
            if self._rooms.get(number) is room:
                del self._rooms[number]
            self._changed.notify_all()

    def finish_request(self, request: Any, client_address: Any) -> None:
        with suppress(OSError):
            link = Link(request)
            try:
                self._host(link, link.hear(Knock))
            except TransferError as error:
                link.say(Reply, Reply(refusal=str(error)))

    def _host(self, link: Link, knock: Knock) -> None:
        room, deadline = None, time.monotonic() + meeting_seconds()
        try:
            while (progress := link.hear(Progress)) is not Progress.DONE or room is None:
                with self._changed:
                    room = room or self._enter(knock, deadline)
                    reply = Reply() if room is None else self._reply(room, knock, progress)
                link.say(Reply, reply)
            room.progress[knock.node.rank.number] = progress
        except OSError as error:
            if room is not None:
                room.failure = room.failure or f"the decode node dropped the request, or was lost ({error})"
            raise

    def _enter(self, knock: Knock, deadline: float) -> Room | None:
        self._changed.wait_for(lambda: knock.room in self._rooms, BEAT)
        if (room := self._rooms.get(knock.room)) is None:
            if time.monotonic() < deadline:
                return None
            raise TransferError(
                f"the prefill node did not get this request within {meeting_seconds():g} seconds, or has "
                "ended it"
            )
        room.first = room.first or knock
        if room.first.caller != knock.caller or knock.node.rank.number in room.progress:
            raise TransferError("another request has the same `bootstrap_room`")
        room.progress[knock.node.rank.number] = Progress.QUEUED
        try:
            knock.node.require_fit(self._node)
            if knock.prompt != room.prompt:
                raise TransferError("the two nodes got different prompts")
        except TransferError as error:
            room.failure = str(error)
        return room

    def _reply(self, room: Room, knock: Knock, progress: Progress) -> Reply:
        room.progress[knock.node.rank.number] = progress
        if progress is Progress.READY:
            self._changed.wait_for(lambda: room.offer or room.failure, BEAT)
        if room.failure:
            raise TransferError(room.failure)
        return Reply(offer=room.offer if progress is Progress.READY else None)
