"""Connects an engine to the other node: it shakes hands, holds a prefill's cache and fetches one."""

from __future__ import annotations

import asyncio
import hashlib
import json
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, cast
from urllib.parse import urlparse

import numpy as np
import torch
from lmdeploy.pytorch.disagg.conn import protocol

from dlpatch.engines.lmdeploy import compat
from dlpatch.engines.lmdeploy.disaggregation.transport import Blocks, CacheServer, Peer, TransferError, pull
from dlpatch.engines.lmdeploy.support import SUPPORT
from dlpatch.engines.shared import active
from dlpatch.env import TRANSPORT_ADDRESS, logger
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


#: Seconds for which a prefill's cache is held when nobody fetches or frees it.
HOLD_SECONDS = 60.0


def _digest(prompt: Sequence[int]) -> bytes:
    return hashlib.sha256(np.asarray(prompt, "<i8").tobytes()).digest()


def _listening_address() -> tuple[str, int]:
    text = TRANSPORT_ADDRESS.text() or "127.0.0.1"
    try:
        address = urlparse(f"//{text}")
        return address.hostname or "127.0.0.1", address.port or 0
    except ValueError:
        raise ConfigurationError(
            f"{TRANSPORT_ADDRESS.name} is {text!r}, which is no address. Set it to HOST or HOST:PORT."
        ) from None


def own_agent(executor: ExecutorBase) -> BaseModelAgent:
    """Returns the model agent of a node, whose one rank runs in the engine's own process."""
    return cast("UniExecutor", executor).model_agent


class TcpConnection:
    """Replaces lmdeploy's `EngineP2PConnection`, whose backends need RDMA and raw device addresses."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._peers: dict[str, Peer] = {}
        self._server: CacheServer | None = None
        self._loop: asyncio.AbstractEventLoop | None = None
        if engine.engine_config.role.name == "Prefill":
            self._server = CacheServer(*_listening_address(), self._cache, self)

    @cached_property
    def _cache(self) -> Blocks:
        engine = own_agent(self.engine.executor).cache_engine
        caches = [*(cache for layer in engine.gpu_cache for cache in layer), *compat.indexer_caches(engine)]
        return Blocks(part for cache in caches for part in getattr(cache, "kernel_views", [cache]))

    def _layout(self) -> list[str]:
        limits, dtypes = active.context().limits, [region.dtype for region in self._cache.regions]
        # Only a latent has an int8 cache beside one of another dtype.
        has_int8_latent = any(a != b for a, b in zip(dtypes[::2], dtypes[1::2], strict=False))
        return [limits.cache_layout, *[limits.int8_latent_layout] * has_int8_latent, *self._cache.layout()]

    def p2p_initialize(self, init_request: DistServeInitRequest) -> Any:
        if init_request.protocol.name != "TCP":
            SUPPORT.require("rdma_migration")
        offer: dict[str, Any] = {"layout": self._layout()}
        if self._server:
            peer = self._server.invite(init_request.remote_engine_id)
            if peer.host in ("0.0.0.0", "::"):
                peer = replace(peer, host=urlparse(init_request.local_engine_id).hostname)
            offer["peer"] = asdict(peer)
        endpoint = {"protocol": init_request.protocol, "endpoint_info": json.dumps(offer)}
        return protocol.DistServeInitResponse(
            status=protocol.DistServeConnectionStatus.SUCCESS,
            engine_endpoint_info={"zmq_address": ""},
            kvtransfer_endpoint_info=[endpoint],
        )

    def p2p_connect(self, conn_request: DistServeConnectionRequest) -> Any:
        offer = json.loads(conn_request.remote_kvtransfer_endpoint_info[0].endpoint_info)
        if offer["layout"] != self._layout():
            raise ConfigurationError(
                f"The cache of {conn_request.remote_engine_id} has blocks of {offer['layout'][:3]}, and "
                f"this one of {self._layout()[:3]}. "
                "Give both nodes the same model, dtype, block size and vendor."
            )
        if "peer" in offer:
            self._peers[conn_request.remote_engine_id] = Peer(**offer["peer"])
        return protocol.DistServeConnectionResponse(status=protocol.DistServeConnectionStatus.SUCCESS)

    def p2p_drop_connect(self, drop_conn_request: DistServeDropConnectionRequest) -> dict[str, bool]:
        self._peers.pop(drop_conn_request.remote_engine_id, None)
        if self._server:
            self._server.forget(drop_conn_request.remote_engine_id)
        return {"success": True}

    def held_sequence(self, session: int) -> Any:
        found = self.engine.scheduler.sessions.get(session)
        sequences = list(found.sequences.values()) if found else []
        return next((seq for seq in sequences if seq.status.name == "TO_BE_MIGRATED"), None)

    def hold(self, session: int) -> None:
        self._loop = asyncio.get_running_loop()
        self._loop.call_later(HOLD_SECONDS, self._end, session)

    def holds(self, session: int, digest: bytes, blocks: Sequence[int]) -> bool:
        seq = self.held_sequence(session)
        return (
            seq is not None
            and digest == _digest(seq.all_ids[: seq.num_history_ids])
            and list(blocks) == self._block_table(seq)
        )

    def release(self, session: int) -> None:
        if self._loop:
            self._loop.call_soon_threadsafe(self._end, session)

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
                await self._copy(seq.migration_request, _digest(seq.all_ids), self._block_table(seq))
            if seq.status.name == "MIGRATION_READY":
                seq.set_step(seq.num_all_ids - 1)
        except OSError as error:
            source = seq.migration_request.remote_engine_id
            logger.warning(
                "Session %s prefills here, because no cache came from %s: %s.", seq.session_id, source, error
            )
        finally:
            allocator.free(pinned)

    async def _copy(self, request: MigrationRequest, digest: bytes, blocks: list[int]) -> None:
        peer = self._peers.get(request.remote_engine_id)
        cache, remote_blocks = self._cache, request.remote_block_ids
        if peer is None:
            raise TransferError("there was no handshake with it")
        if len(remote_blocks) != len(blocks):
            raise TransferError(f"it offers {len(remote_blocks)} blocks, and the prompt has {len(blocks)}")
        if not all(0 <= number < 2**63 for number in (request.remote_session_id, *remote_blocks)):
            raise TransferError("the request names no session or blocks of it")
        staged = cache if cache.on_host else cache.staging(len(blocks))
        memory = staged.in_place(blocks if cache.on_host else range(len(blocks)))
        await asyncio.to_thread(pull, peer, request.remote_session_id, digest, remote_blocks, memory)
        if not cache.on_host:
            # This runs between steps, in their thread. A copy from another would break graph capture.
            index = torch.tensor(blocks).to(cache.regions[0].device)
            for region, arrived in zip(cache.regions, staged.regions, strict=True):
                with torch.inference_mode():
                    region.index_copy_(0, index, arrived.to(region.device))
                await asyncio.sleep(0)


class AwaitedTcpConnection(TcpConnection):
    """Serves the releases that await `p2p_initialize`."""

    async def p2p_initialize(self, init_request: DistServeInitRequest) -> Any:
        return super().p2p_initialize(init_request)
