"""Keeps the ranks of one host off the network, and ends vLLM's processes with their server."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from dlpatch.engines.shared.overrides import overridden
from dlpatch.engines.shared.resources import loopback
from dlpatch.engines.shared.resources.orphans import declare_exit_with_parent
from dlpatch.engines.vllm.pack import pack

if TYPE_CHECKING:
    from vllm.config.parallel import ParallelConfig
    from vllm.v1.worker.worker_base import WorkerWrapperBase

_CHOOSES_LOOPBACK = "vLLM keeps the groups of one host on loopback."

declare_exit_with_parent(pack)
loopback.declare_store_on_loopback(pack)


def _is_on_one_host(parallel: ParallelConfig) -> bool:
    if parallel.distributed_executor_backend == "external_launcher":
        return os.environ.get("LOCAL_WORLD_SIZE") == str(parallel.world_size)
    return (
        parallel.distributed_executor_backend in ("uni", "mp")
        and parallel.nnodes == 1
        and (parallel.data_parallel_size == 1 or loopback.is_loopback(parallel.data_parallel_master_ip))
    )


@pack.wrap(
    "vllm.v1.worker.worker_base:WorkerWrapperBase.init_device",
    reason="The groups of the workers listen on the machine's own address. Under torchrun, they wait for a "
    "store that nobody serves.",
    remove_when=_CHOOSES_LOOPBACK,
)
def ranks_on_loopback(original: Callable[[Any], Any], self: WorkerWrapperBase) -> Any:
    if not _is_on_one_host(self.vllm_config.parallel_config):
        return original(self)
    method = self.worker.distributed_init_method = loopback.rendezvous(self.worker.distributed_init_method)
    with loopback.one_host(launcher_has_store=method == "env://"):
        return original(self)


@pack.wrap(
    "vllm.config.parallel:ParallelConfig.stateless_init_dp_group",
    reason="The group of the data-parallel engines listens on the machine's own address.",
    remove_when=_CHOOSES_LOOPBACK,
)
def engines_on_loopback(original: Callable[..., Any], self: ParallelConfig, *args: Any, **kwargs: Any) -> Any:
    if not loopback.is_loopback(self.data_parallel_master_ip):
        return original(self, *args, **kwargs)
    with loopback.one_host():
        return original(self, *args, **kwargs)


@pack.wrap(
    "vllm.v1.executor.ray_utils:initialize_ray_cluster",
    versions=">=0.35",
    reason="Ray may put a replica's first worker on any node, but the replicas look for it at their "
    "engine's address, and wait for ever.",
    remove_when="vLLM ties a replica's placement group to the node of its engine.",
)
def replica_beside_its_engine(
    original: Callable[..., Any], parallel_config: ParallelConfig, *args: Any, **kwargs: Any
) -> Any:
    if parallel_config.data_parallel_size == 1:
        return original(parallel_config, *args, **kwargs)
    import ray

    place = ray.util.placement_group

    def place_here(bundles: list[dict[str, float]], **options: Any) -> Any:
        here = {f"node:{ray.util.get_node_ip_address()}": 0.001}
        return place([bundles[0] | here, *bundles[1:]], **options)

    with overridden(ray.util, "placement_group", place_here):
        return original(parallel_config, *args, **kwargs)
