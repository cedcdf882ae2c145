"""Runs lmdeploy's Ray executor, and its engine as a Ray actor, on any vendor that has a Ray resource."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from dlpatch.engines.lmdeploy.options import DEFAULT_DEVICE, ray_resource
from dlpatch.engines.lmdeploy.pack import pack
from dlpatch.engines.shared import active

if TYPE_CHECKING:
    from lmdeploy.pytorch.engine.executor.ray_executor import RayExecutor, RayWorkerWrapper

_EXECUTOR = "lmdeploy.pytorch.engine.executor.ray_executor"
_FROM_BACKEND = "The executor takes devices and their Ray resource from the backend."


@pack.replace(
    "lmdeploy.pytorch.ray:get_device_str",
    independent="It only names the device.",
    reason="Ray resources come from a fixed list of device types.",
    remove_when=_FROM_BACKEND,
)
def vendor_ray_resource(device_type: str | None = None) -> str:
    return ray_resource(active.context())


@pack.wrap(
    f"{_EXECUTOR}:RayExecutor._init_distributed_environment_by_device",
    reason="Devices are handed out by rules for four device types. The rule for CUDA only orders the "
    "workers, and leaves each to take the device that Ray gave it.",
    remove_when=_FROM_BACKEND,
)
def order_ray_workers(original: Callable[[Any, str], None], self: RayExecutor, device_str: str) -> None:
    original(self, DEFAULT_DEVICE)


@pack.wrap(
    f"{_EXECUTOR}:RayWorkerWrapper.init_process_group",
    reason="Ray does not hide the other devices from a worker for every vendor, or when told not to.",
    remove_when=_FROM_BACKEND,
)
def bind_ray_worker(
    original: Callable[..., None], self: RayWorkerWrapper, rank: int, *args: Any, **kwargs: Any
) -> None:
    _bind_assigned_device(rank)
    original(self, rank, *args, **kwargs)


def _bind_assigned_device(rank: int) -> None:
    import ray

    device = active.context().device
    assigned = ray.get_runtime_context().get_accelerator_ids().get(ray_resource(active.context())) or [rank]
    device.bind(int(assigned[0] if str(assigned[0]).isdigit() else rank) % device.count())


@pack.wrap(
    "lmdeploy.pytorch.ray:get_resource_kwargs",
    reason="An engine that is a Ray actor can ask only for two fixed resources.",
    remove_when=_FROM_BACKEND,
)
def engine_actor_resource(original: Callable[..., Any], device_str: str, resource_used: float = 0.01) -> Any:
    if device_str == "GPU":
        return original(device_str, resource_used)
    return {"resources": {device_str: resource_used}}


@pack.wrap(
    "lmdeploy.pytorch.engine.mp_engine.ray_engine:RayEngineWorker.__init__",
    reason="With one rank, the model runs in the actor, from which Ray may not hide the other devices.",
    remove_when=_FROM_BACKEND,
)
def bind_engine_actor(original: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
    _bind_assigned_device(0)
    original(self, *args, **kwargs)


@pack.wrap(
    f"{_EXECUTOR}:RayWorkerWrapper.warmup_dist",
    reason="The first collective runs on 'cuda'. For this call and thread, that names the vendor's device.",
    remove_when=_FROM_BACKEND,
)
def first_collective_on_device(original: Callable[[Any], None], self: RayWorkerWrapper) -> None:
    from dlpatch.engines.shared.cuda import CudaMeansDevice

    with CudaMeansDevice(active.context()):
        original(self)
