"""The KV connector. vLLM makes one in its scheduler, and one in each worker."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, cast

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, KVConnectorRole, SupportsHMA
from vllm.exceptions import RetryableRequestError

from dlpatch.engines.shared import active
from dlpatch.engines.shared.transfer.messages import Address
from dlpatch.engines.vllm.disaggregation.bootstrap import BootstrapProxy
from dlpatch.engines.vllm.disaggregation.layerwise import LayerwiseProxy
from dlpatch.engines.vllm.disaggregation.moving import Moving
from dlpatch.engines.vllm.disaggregation.orders import Listening, Orders
from dlpatch.engines.vllm.disaggregation.proxy import Proxy
from dlpatch.engines.vllm.disaggregation.scheduling import Scheduling
from dlpatch.engines.vllm.disaggregation.settings import BOOTSTRAPPED, LAYERWISE

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults
    from vllm.v1.core.kv_cache_manager import KVCacheBlocks
    from vllm.v1.kv_cache_interface import KVCacheConfig
    from vllm.v1.outputs import KVConnectorOutput
    from vllm.v1.request import Request

__all__ = [
    "DlpatchConnector",
    "MooncakeConnector",
    "MooncakeConnectorV1",
    "MooncakeHybridConnector",
    "MooncakeLayerwiseConnector",
    "MooncakePullConnector",
    "unavailable",
]


def unavailable(message: str) -> Exception:
    """Returns the error by which the server answers with status 503."""
    error: Exception = RetryableRequestError(message)
    return error


class DlpatchConnector(KVConnectorBase_V1, SupportsHMA):
    """The decode node pulls whole blocks, between its steps."""

    def __init__(
        self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig
    ) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._moving: Moving | None = None
        if role is KVConnectorRole.SCHEDULER:
            self._proxy = _proxy_for(vllm_config)
            self._scheduling = Scheduling(vllm_config, kv_cache_config, self._proxy)

    def set_xfer_handshake_metadata_pp_aware(self, metadata: dict[tuple[int, int], Any]) -> None:
        stages: dict[int, list[Address]] = {}
        for (stage, _), rank in sorted(metadata.items()):
            stages.setdefault(stage, []).append(Address(rank.host, rank.port))
        self._scheduling.ranks = list(stages.values())

    def on_new_request(self, request: Request) -> None:
        self._scheduling.admit(request)

    def get_num_new_matched_tokens(
        self, request: Request, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        missing = self._scheduling.missing_tokens(request, num_computed_tokens)
        return missing, bool(missing)

    def get_loaded_kv_cache_group_ids(self, request: Request) -> tuple[int, ...]:
        """Names no group, so that vLLM clears all new blocks. The end of the last one stays unwritten."""
        return ()

    def update_state_after_alloc(
        self, request: Request, blocks: KVCacheBlocks, num_external_tokens: int
    ) -> None:
        self._scheduling.begin_fetch(request, blocks.get_block_ids(), num_external_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> Orders:
        return self._scheduling.take_orders()

    def update_connector_output(self, connector_output: KVConnectorOutput) -> None:
        self._scheduling.end_fetches(connector_output.finished_recving or ())

    def request_finished_all_groups(
        self, request: Request, block_ids: tuple[list[int], ...]
    ) -> tuple[bool, dict[str, Any] | None]:
        return self._scheduling.finish(request, block_ids)

    def request_finished(self, request: Request, block_ids: list[int]) -> tuple[bool, dict[str, Any] | None]:
        """`MultiConnector` calls this one if another of its connectors knows no cache groups."""
        return self._scheduling.finish(request, (block_ids,))

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        self._moving = Moving(self._vllm_config, self._kv_cache_config, active.context())

    def get_handshake_metadata(self) -> Listening | None:
        return Listening(*self._moving.server.address) if self._moving and self._moving.server else None

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        assert self._moving is not None
        orders = cast(Orders, self._get_connector_metadata())
        for order in orders.orders:
            self._moving.begin(order)
        for request, reason in orders.failures.items():
            self._moving.fail(request, reason)

    def get_transfer_results(self, finished_req_ids: set[str]) -> KVConnectorTransferResults:
        assert self._moving is not None
        return self._moving.results()

    def wait_for_layer_load(self, layer_name: str) -> None:
        """A request runs only once all its blocks are here."""

    def save_kv_layer(self, layer_name: str, kv_layer: Any, attn_metadata: Any, **kwargs: Any) -> None:
        """Blocks are offered only when their request has ended."""

    def wait_for_save(self) -> None:
        """No step saves anything."""

    def shutdown(self) -> None:
        if self._moving:
            self._moving.close()
        if self.role is KVConnectorRole.SCHEDULER:
            self._proxy.close()


def _proxy_for(config: VllmConfig) -> Proxy:
    kinds = {BOOTSTRAPPED: BootstrapProxy, LAYERWISE: LayerwiseProxy}
    return kinds.get(config.kv_transfer_config.kv_connector, Proxy)(config)


# vLLM looks a connector up here by the name that the user gave, which also chooses the transport and proxy.
MooncakeConnector = MooncakeLayerwiseConnector = DlpatchConnector
MooncakeConnectorV1 = MooncakeHybridConnector = MooncakePullConnector = DlpatchConnector
