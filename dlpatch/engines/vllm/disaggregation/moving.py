"""A worker's half of the connector: it holds and serves its blocks, or fetches them."""

from __future__ import annotations

from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, NamedTuple

from vllm.config.kv_transfer import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults
from vllm.distributed.parallel_state import get_pp_group, get_tp_group

from dlpatch.engines.shared.context import Context
from dlpatch.engines.shared.resources.loopback import is_loopback
from dlpatch.engines.shared.transfer import client
from dlpatch.engines.shared.transfer.link import Tcp, TransferError, Transport
from dlpatch.engines.shared.transfer.messages import Address, Node
from dlpatch.engines.shared.transfer.mooncake import Mooncake
from dlpatch.engines.shared.transfer.server import CacheServer
from dlpatch.engines.shared.transfer.shares import Rank
from dlpatch.engines.shared.transfer.shelf import Shelf
from dlpatch.engines.vllm.disaggregation.regions import Regions, traits
from dlpatch.engines.vllm.disaggregation.settings import own_address, settings_of, uses_mooncake
from dlpatch.env import TRANSPORT_ADDRESS, logger

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.kv_cache_interface import KVCacheConfig

    from dlpatch.engines.vllm.disaggregation.orders import Order

__all__ = ["Moving"]

_FETCHES_AT_ONCE = 8
#: The most that one step copies to the device, so that the other requests go on decoding.
_BYTES_IN_A_STEP = 64 << 20


class _Fetch(NamedTuple):
    arrival: Future[None]
    #: The copies to the device that are left.
    copies: Iterator[int]


class Moving:
    """Every method runs on the model's thread. Other threads touch only the host's memory."""

    def __init__(self, config: VllmConfig, planned: KVCacheConfig, context: Context) -> None:
        settings, address = settings_of(config), _rank_address(config)
        self._regions = Regions(config, planned, context)
        self._transport: Transport = Tcp()
        if uses_mooncake(config):
            self._transport = Mooncake(address.host, settings.mooncake_protocol, settings.device_name)
        self._node = Node(
            traits(config, context) | {"transport": self._transport.name},
            Rank(get_tp_group().rank_in_group, get_tp_group().world_size),
            {name: region.form for name, region in self._regions.by_name.items()},
        )
        self._shelf = Shelf(settings.hold_seconds)
        self._threads = ThreadPoolExecutor(_FETCHES_AT_ONCE, "dlpatch-cache-fetch")
        self._fetches: dict[str, _Fetch] = {}
        self.server = None
        if config.kv_transfer_config.is_kv_producer:
            self.server = CacheServer(address, self._node, self._shelf, self._transport)
            if is_loopback(address.host):
                logger.info("Only this host can fetch the cache. For others, set %s.", TRANSPORT_ADDRESS.name)

    def fail(self, request: str, reason: str) -> None:
        arrival: Future[None] = Future()
        arrival.set_exception(TransferError(reason))
        self._fetches[request] = _Fetch(arrival, iter(()))

    def begin(self, order: Order) -> None:
        blocks = self._regions.blocks(order)
        if order.offer is None:
            self._shelf.hold(order.request, order.ticket, blocks)
            return
        room = blocks if blocks.on_host else blocks.host_room()
        source = order.offer.remote_ranks, order.ticket
        arrival = self._threads.submit(client.fetch, room, self._node, *source, self._transport)
        self._fetches[order.request] = _Fetch(arrival, iter(()) if room is blocks else blocks.fill_from(room))

    def results(self) -> KVConnectorTransferResults:
        results, budget = KVConnectorTransferResults(self._shelf.take_ended()), _BYTES_IN_A_STEP
        for request, fetch in self._fetches.items():
            if not fetch.arrival.done():
                continue
            if error := fetch.arrival.exception():
                logger.error("No cache came for the request %s: %s.", request, error)
                results.failed_recving.add(request)
            else:
                while budget > 0 and (copied := next(fetch.copies, None)) is not None:
                    budget -= copied
                if budget <= 0:
                    continue
            results.finished_recving.add(request)
        for request in results.finished_recving:
            del self._fetches[request]
        return results

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        if self.server:
            self.server.close()


def _rank_address(config: VllmConfig) -> Address:
    """A port that the user chose is that of the first rank of the first replica. The others follow it."""
    host, port = own_address()
    if not port and config.kv_transfer_config.kv_port != KVTransferConfig.kv_port:
        port = config.kv_transfer_config.kv_port
    parallel, ranks = config.parallel_config, get_tp_group()
    stage = parallel.data_parallel_index * parallel.pipeline_parallel_size + get_pp_group().rank_in_group
    return Address(host, port and port + stage * ranks.world_size + ranks.rank_in_group)
