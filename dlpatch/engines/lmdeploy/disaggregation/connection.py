"""Connects an engine to the other node: it shakes hands, holds a prefill's cache and fetches one."""

from __future__ import annotations

import asyncio
import hashlib
import hmac
import json
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast
from urllib.parse import urlparse

import numpy as np
from lmdeploy.pytorch.disagg.conn import protocol
from pydantic import TypeAdapter

from dlpatch.checkpoints.fingerprint import fingerprint
from dlpatch.engines.lmdeploy import compat
from dlpatch.engines.lmdeploy.support import SUPPORT
from dlpatch.engines.shared import active
from dlpatch.engines.shared.transfer import client
from dlpatch.engines.shared.transfer.blocks import Blocks, Region, Span
from dlpatch.engines.shared.transfer.link import Tcp, TransferError
from dlpatch.engines.shared.transfer.messages import Address, Node, Ticket
from dlpatch.engines.shared.transfer.server import CacheServer, listening_address
from dlpatch.engines.shared.transfer.shares import Rank
from dlpatch.engines.shared.transfer.shelf import HOLD_SECONDS
from dlpatch.env import logger
from dlpatch.errors import ConfigurationError

if TYPE_CHECKING:
    from lmdeploy.pytorch.disagg.conn.protocol import (
        DistServeConnectionRequest,
        DistServeDropConnectionRequest,
        DistServeInitRequest,
        MigrationRequest,
    )
    from lmdeploy.pytorch.engine.engine import Engine
    from lmdeploy.pytorch.engine.executor.base import ExecutorBase
    from lmdeploy.pytorch.engine.executor.uni_executor import UniExecutor
    from lmdeploy.pytorch.engine.model_agent.agent import BaseModelAgent
    from lmdeploy.pytorch.messages import SchedulerSequence

__all__ = ["AwaitedTcpConnection", "TcpConnection", "own_agent"]


@dataclass(frozen=True)
class _Offer:
    """What a node tells the other at the handshake. Only a prefill node has an address and a secret."""

    node: Node
    address: Address | None = None
    secret: str = ""


_OFFERS = TypeAdapter(_Offer)


def _prompt_hash(prompt: Sequence[int]) -> str:
    return hashlib.sha256(np.asarray(prompt, "<i8").tobytes()).hexdigest()


def own_agent(executor: ExecutorBase) -> BaseModelAgent:
    """Returns the model agent of a node, whose one rank runs in the engine's own process."""
    return cast("UniExecutor", executor).model_agent


class TcpConnection:
    """Replaces lmdeploy's `EngineP2PConnection`, whose backends need RDMA and raw device addresses."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._peers: dict[str, _Offer] = {}
        #: The secret that each decode node was given.
        self._secrets: dict[str, str] = {}
        self._server: CacheServer | None = None
        self._loop: asyncio.AbstractEventLoop | None = None
        if engine.engine_config.role.name == "Prefill":
            self._server = CacheServer(listening_address(), self._node, self, Tcp())

    @cached_property
    def _regions(self) -> dict[str, Region]:
        engine = own_agent(self.engine.executor).cache_engine
        caches = [*(cache for layer in engine.gpu_cache for cache in layer), *compat.indexer_caches(engine)]
        parts = [part for cache in caches for part in getattr(cache, "kernel_views", [cache]) if part.numel()]
        return {f"cache {number}": Region(part) for number, part in enumerate(parts)}

    @cached_property
    def _node(self) -> Node:
        limits, dtypes = active.context().limits, {region.tensor.dtype for region in self._regions.values()}
        traits = {
            "weights": fingerprint(Path(own_agent(self.engine.executor).model_path)),
            "`hf_overrides`": json.dumps(self.engine.engine_config.hf_overrides or {}, sort_keys=True),
            "dtype": str(self.engine.model_config.dtype),
            # Only an int8 latent has a cache of another dtype beside it.
            "cache layout": " and ".join([limits.cache_layout, limits.int8_latent_layout][: len(dtypes)]),
        }
        return Node(traits, Rank(0, 1), {name: region.form for name, region in self._regions.items()})

    def p2p_initialize(self, init_request: DistServeInitRequest) -> Any:
        if init_request.protocol.name != "TCP":
            SUPPORT.require("rdma_migration")
        offer = _Offer(self._node)
        if self._server:
            secret = self._secrets[init_request.remote_engine_id] = secrets.token_hex(32)
            host, port = self._server.address
            if host in ("0.0.0.0", "::"):
                host = urlparse(init_request.local_engine_id).hostname
            offer = _Offer(self._node, Address(host, port), secret)
        endpoint = {"protocol": init_request.protocol, "endpoint_info": _OFFERS.dump_json(offer).decode()}
        return protocol.DistServeInitResponse(
            status=protocol.DistServeConnectionStatus.SUCCESS,
            engine_endpoint_info={"zmq_address": ""},
            kvtransfer_endpoint_info=[endpoint],
        )

    def p2p_connect(self, conn_request: DistServeConnectionRequest) -> Any:
        offer = _OFFERS.validate_json(conn_request.remote_kvtransfer_endpoint_info[0].endpoint_info)
        try:
            self._node.require_fit(offer.node)
        except TransferError as error:
            raise ConfigurationError(
                f"This node cannot work with {conn_request.remote_engine_id}, because {error}. "
                "Give both nodes the same model, dtype, block size and vendor."
            ) from None
        self._peers[conn_request.remote_engine_id] = offer
        return protocol.DistServeConnectionResponse(status=protocol.DistServeConnectionStatus.SUCCESS)

    def p2p_drop_connect(self, drop_conn_request: DistServeDropConnectionRequest) -> dict[str, bool]:
        self._peers.pop(drop_conn_request.remote_engine_id, None)
        self._secrets.pop(drop_conn_request.remote_engine_id, None)
        return {"success": True}

    def held_sequence(self, session: int) -> Any:
        found = self.engine.scheduler.sessions.get(session)
        sequences = list(found.sequences.values()) if found else []
        return next((seq for seq in sequences if seq.status.name == "TO_BE_MIGRATED"), None)

    def hold(self, session: int) -> None:
        self._loop = asyncio.get_running_loop()
        self._loop.call_later(HOLD_SECONDS, self._end, session)

    @contextmanager
    def lend(self, ticket: Ticket) -> Iterator[Blocks]:
        """Serves a session's blocks once. It runs in the server's threads."""
        self._require_secret(ticket)
        try:
            table = self._held_table(ticket)
            blocks = Blocks(self._regions, [Span(0, table)])
            yield blocks if blocks.on_host else blocks.host_copy()
            if self._held_table(ticket) != table:
                raise TransferError("the prefill node freed the blocks while it sent them")
        finally:
            self.release(ticket)

    def release(self, ticket: Ticket) -> None:
        self._require_secret(ticket)
        if self._loop:
            self._loop.call_soon_threadsafe(self._end, ticket.serial)

    def _require_secret(self, ticket: Ticket) -> None:
        given = ticket.secret.encode()
        if not any(hmac.compare_digest(given, secret.encode()) for secret in list(self._secrets.values())):
            raise TransferError("the secret is not that of the last handshake")

    def _held_table(self, ticket: Ticket) -> list[int]:
        seq = self.held_sequence(ticket.serial)
        if seq is None or ticket.prompt != _prompt_hash(seq.all_ids[: seq.num_history_ids]):
            raise TransferError(f"session {ticket.serial} holds no cache for this prompt")
        return self._block_table(seq)

    def _end(self, session: int) -> None:
        if self.held_sequence(session) is not None:
            self.engine.end_session(session)

    def _block_table(self, seq: SchedulerSequence) -> list[int]:
        return list(self.engine.scheduler.block_manager.get_block_table(seq).tolist())

    async def fetch(self, seq: SchedulerSequence) -> None:
        """Fetches the cache of the prompt, and marks all its tokens but the last as cached.

        If the transfer fails, no token is cached. This node samples every token either way, so stop
        words, grammars and logprobs need no second path.
        """
        if seq.status.name != "MIGRATION_READY":
            return
        allocator = self.engine.scheduler.block_manager.allocator
        # A request that is cancelled meanwhile must not pass its blocks on while they are written.
        pinned = seq.logical_blocks.get_real_blocks().copy()
        allocator.add_ref_count(pinned, 1)
        try:
            if not seq.migration_request.is_dummy_prefill:
                await self._copy(seq.migration_request, _prompt_hash(seq.all_ids), self._block_table(seq))
            if seq.status.name == "MIGRATION_READY":
                seq.set_step(seq.num_all_ids - 1)
        except OSError as error:
            source = seq.migration_request.remote_engine_id
            logger.warning(
                "Session %s prefills here, because no cache came from %s: %s.", seq.session_id, source, error
            )
        finally:
            allocator.free(pinned)

    async def _copy(self, request: MigrationRequest, prompt: str, table: list[int]) -> None:
        peer = self._peers.get(request.remote_engine_id)
        if peer is None or peer.address is None:
            raise TransferError("there was no handshake with it")
        ticket, blocks = (
            Ticket(request.remote_session_id, peer.secret, prompt),
            Blocks(self._regions, [Span(0, table)]),
        )
        room = blocks if blocks.on_host else blocks.host_room()
        await asyncio.to_thread(client.fetch, room, self._node, [[peer.address]], ticket, Tcp())
        if room is not blocks:
            # This runs between steps, in their thread. A copy from another would break graph capture.
            for _ in blocks.fill_from(room):
                await asyncio.sleep(0)


class AwaitedTcpConnection(TcpConnection):
    """Serves the releases that await `p2p_initialize`."""

    async def p2p_initialize(self, init_request: DistServeInitRequest) -> Any:
        return super().p2p_initialize(init_request)
