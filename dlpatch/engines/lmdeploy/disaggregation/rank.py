"""One rank's end of the transfer. It lives beside the rank's cache, in whichever process that is."""

from __future__ import annotations

import asyncio
import hmac
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from dlpatch.checkpoints.fingerprint import fingerprint
from dlpatch.engines.lmdeploy import compat
from dlpatch.engines.lmdeploy.disaggregation import MARKER
from dlpatch.engines.lmdeploy.disaggregation.orders import Drop, Fetch, Hold, Order, Start
from dlpatch.engines.shared import active
from dlpatch.engines.shared.transfer import client
from dlpatch.engines.shared.transfer import link as links
from dlpatch.engines.shared.transfer.blocks import Blocks, Region
from dlpatch.engines.shared.transfer.link import Tcp, TransferError, Transport
from dlpatch.engines.shared.transfer.messages import Address, Node, Ticket
from dlpatch.engines.shared.transfer.mooncake import Mooncake
from dlpatch.engines.shared.transfer.server import CacheServer, listening_address
from dlpatch.engines.shared.transfer.shares import Rank
from dlpatch.env import TRANSPORT_ADDRESS
from dlpatch.errors import ConfigurationError

if TYPE_CHECKING:
    from lmdeploy.pytorch.engine.model_agent.agent import BaseModelAgent

__all__ = ["EVERY_INTERFACE", "RankEnd", "end_of", "start_rank"]

EVERY_INTERFACE = ("0.0.0.0", "::")
_FETCHES_AT_ONCE = 8
_POLL_SECONDS = 0.02


@dataclass
class _Held:
    ticket: Ticket
    blocks: Blocks
    deadline: float
    readers: int = 0


class RankEnd:
    """`carry_out` runs on the model's thread. `lend` and `release` serve readers, in other threads."""

    def __init__(self, agent: BaseModelAgent, order: Start) -> None:
        self._agent, self._secret, self._regions = agent, order.secret, _regions(agent)
        host, port = listening_address()
        if order.uses_mooncake and host in EVERY_INTERFACE:
            raise ConfigurationError(
                f"Mooncake tells the other nodes where this one is, so {host} will not do. "
                f"Name one address of this host in {TRANSPORT_ADDRESS.name}."
            )
        self._transport: Transport = Mooncake(host, "rdma", "") if order.uses_mooncake else Tcp()
        limits = active.context().limits
        dtypes = {region.tensor.dtype for region in self._regions.values() if not region.table}
        rank = Rank(agent.rank, agent.dist_config.world_size)
        traits = {
            "weights": fingerprint(Path(agent.model_path)),
            **order.traits,
            # Only an int8 latent has a cache of another dtype beside it.
            "cache layout": " and ".join([limits.cache_layout, limits.int8_latent_layout][: len(dtypes)]),
            "number of ranks": str(rank.of),
            "transport": self._transport.name,
        }
        self.node = Node(traits, rank, {name: region.form for name, region in self._regions.items()})
        self._held: dict[int, _Held] = {}
        self._changed = threading.Condition()
        # asyncio's own few threads also carry the `mp` executor's messages.
        self._fetches = ThreadPoolExecutor(_FETCHES_AT_ONCE, "dlpatch-cache-fetch")
        self.address = None
        if order.serves:
            own = Address(host, port and port + rank.number)
            self.address = CacheServer(own, self.node, self, self._transport).address

    async def carry_out(self, order: Order) -> str:
        """Returns why the order failed, or an empty string. The engine waits for an answer in any case."""
        try:
            if isinstance(order, Hold):
                await self._hold(order)
            elif isinstance(order, Fetch):
                await self._fetch(order)
            elif isinstance(order, Drop):
                self._end(order.ticket)
            else:
                reached = asyncio.Event()
                self._agent.set_forward_inputs({MARKER: reached})
                await reached.wait()
        except Exception as error:
            return str(error) or type(error).__name__
        return ""

    async def _hold(self, order: Hold) -> None:
        blocks = Blocks(self._regions, order.spans)
        # A copy from the device on another thread would break graph capture.
        readable = blocks if blocks.on_host else blocks.host_copy()
        held = _Held(order.ticket, readable, time.monotonic() + order.seconds)
        with self._changed:
            self._held[order.ticket.serial] = held
            self._changed.notify_all()
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            with self._changed:
                if held.deadline <= time.monotonic() and not held.readers:
                    if self._held.get(order.ticket.serial) is held:
                        del self._held[order.ticket.serial]
                    return

    async def _fetch(self, order: Fetch) -> None:
        blocks = Blocks(self._regions, order.spans)
        room = blocks if blocks.on_host else blocks.host_room()
        arguments = room, self.node, [order.sources], order.ticket, self._transport
        await asyncio.wrap_future(self._fetches.submit(client.fetch, *arguments))
        if room is not blocks:
            for _ in blocks.fill_from(room):
                await asyncio.sleep(0)

    @contextmanager
    def lend(self, ticket: Ticket) -> Iterator[Blocks]:
        with self._changed:
            self._await(ticket)
            held = self._held.get(ticket.serial)
            if held is None or held.ticket.prompt != ticket.prompt or held.deadline <= time.monotonic():
                raise TransferError(f"session {ticket.serial} holds no cache for this prompt")
            held.readers += 1
        try:
            yield held.blocks
        finally:
            with self._changed:
                held.readers -= 1

    def release(self, ticket: Ticket) -> None:
        with self._changed:
            self._await(ticket)
            self._end(ticket)

    def _await(self, ticket: Ticket) -> None:
        if not hmac.compare_digest(ticket.secret.encode(), self._secret.encode()):
            raise TransferError("the secret is not that of the last handshake")
        # A reader can come before this rank has heard of the hold.
        self._changed.wait_for(lambda: ticket.serial in self._held, links.TIMEOUT / 2)

    def _end(self, ticket: Ticket) -> None:
        if held := self._held.get(ticket.serial):
            held.deadline = 0


def start_rank(agent: BaseModelAgent, order: Start) -> tuple[Node, Address | None]:
    end = vars(agent)["dlpatch_transfer"] = RankEnd(agent, order)
    return end.node, end.address


def end_of(agent: BaseModelAgent) -> RankEnd:
    end: RankEnd = vars(agent)["dlpatch_transfer"]
    return end


def _regions(agent: BaseModelAgent) -> dict[str, Region]:
    """Both nodes have as many ranks, so no region is ever split. The states have the second table."""
    parts = [part for part in compat.kernel_caches(agent.cache_engine) if part.numel()]
    regions = {f"cache {number}": Region(part) for number, part in enumerate(parts)}
    if agent.cache_config.states_shapes:
        states = [layer for kind in agent.state_cache_engine.state_caches for layer in kind.unbind(1)]
        regions |= {f"state {number}": Region(state, table=1) for number, state in enumerate(states)}
    return regions
