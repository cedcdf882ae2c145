"""Sends lmdeploy's uses of CUDA to the vendor's device, and leaves `torch` itself as it is."""

from __future__ import annotations

import copy
from collections.abc import Callable
from contextlib import ExitStack
from types import ModuleType
from typing import TYPE_CHECKING, Any

from dlpatch.engines.lmdeploy.pack import MP_EXECUTOR, pack
from dlpatch.engines.shared import active

if TYPE_CHECKING:
    from lmdeploy.pytorch.engine.model_agent.agent import BaseModelAgent

_ENGINE = "lmdeploy.pytorch.engine"
_FROM_BACKEND = "lmdeploy takes streams, events and the device's name from its backend."
_WITHOUT_0_11 = "lmdeploy 0.11 is no longer supported."
_STREAMS = "This module uses CUDA's streams or devices on any device. Only its own name `torch` changes."
_IS_TORCH = "The name stands for torch, which is not part of lmdeploy."
_ONLY_COPIES = "It only copies its argument to the device."
_COPY = "Each step's inputs are copied to CUDA."


@pack.build(
    f"{_ENGINE}.model_agent.agent:torch",
    independent=_IS_TORCH,
    versions=">=0.12",
    reason=_STREAMS,
    remove_when=_FROM_BACKEND,
)
@pack.build(
    f"{_ENGINE}.model_agent:torch",
    independent=_IS_TORCH,
    versions="<0.12",
    reason=_STREAMS,
    remove_when=_WITHOUT_0_11,
)
@pack.build(
    f"{_ENGINE}.cache_engine.engine:torch",
    independent=_IS_TORCH,
    versions=">=0.18",
    reason=_STREAMS,
    remove_when=_FROM_BACKEND,
)
@pack.build(
    f"{_ENGINE}.cache_engine:torch",
    independent=_IS_TORCH,
    versions="<0.18",
    reason=_STREAMS,
    remove_when="lmdeploy 0.17 is no longer supported.",
)
@pack.build(
    f"{_ENGINE}.model_agent.inputs_maker:torch",
    independent=_IS_TORCH,
    versions=">=0.17",
    reason=_STREAMS,
    remove_when=_FROM_BACKEND,
)
@pack.build(
    f"{_ENGINE}.logits_process:torch", independent=_IS_TORCH, reason=_STREAMS, remove_when=_FROM_BACKEND
)
@pack.build(
    f"{_ENGINE}.executor.mp_executor:torch",
    feature=MP_EXECUTOR,
    independent=_IS_TORCH,
    reason=_STREAMS,
    remove_when=_FROM_BACKEND,
)
def redirect_cuda(original: ModuleType) -> object:
    from dlpatch.engines.shared.cuda import TorchView

    return TorchView(active.context())


@pack.replace(
    f"{_ENGINE}.model_agent.agent:_try_to_cuda",
    independent=_ONLY_COPIES,
    versions=">=0.12",
    reason=_COPY,
    remove_when=_FROM_BACKEND,
)
@pack.replace(
    f"{_ENGINE}.model_agent:_try_to_cuda",
    independent=_ONLY_COPIES,
    versions="<0.12",
    reason=_COPY,
    remove_when=_WITHOUT_0_11,
)
def inputs_to_device(val: Any, non_blocking: bool = False) -> Any:
    from torch import Tensor

    from dlpatch.engines.shared.cuda import CopiesWithoutWaiting

    if val is None:
        return None
    context = active.context()
    with ExitStack() as stack:
        if context.capabilities.streams:
            # The engine would copy on a stream of its own, and tells the allocator of that only on CUDA.
            stack.enter_context(context.device.api.stream(context.device.api.default_stream()))
            if context.capabilities.pinned_memory:
                stack.enter_context(CopiesWithoutWaiting())
        if isinstance(val, Tensor):
            return val.to(context.device.torch_device)
        moved = val.to_device(context.device.torch_device)
    # Patches read settings from it that the host needs. Some of these objects are frozen.
    vars(moved)["dlpatch_on_host"] = val
    return moved


@pack.replace(
    "lmdeploy.pytorch.utils:get_gpu_memory",
    independent="It only probes the device.",
    reason="The cache is sized by CUDA's free memory.",
    remove_when=_FROM_BACKEND,
)
def device_memory(device_id: int | None = None) -> tuple[int, int]:
    return active.context().device.memory()


@pack.wrap(
    f"{_ENGINE}.model_agent:BaseModelAgent.build_model",
    reason="Weights are made on 'cuda'. For this call and thread, that names the vendor's device.",
    remove_when=_FROM_BACKEND,
)
def weights_on_device(original: Callable[[Any], None], self: BaseModelAgent) -> None:
    from dlpatch.engines.shared.cuda import CudaMeansDevice, CudaView

    device = active.context().device
    if self.dist_config.world_size == 1:
        device.bind(device.torch_device.index or 0)
    self.device = device.torch_device
    # Loading, uploads and other threads use the default stream, so the steps follow them without an event.
    self.stream = CudaView(active.context()).default_stream()
    with CudaMeansDevice(active.context()):
        original(self)


@pack.wrap(
    f"{_ENGINE}.model_agent:BaseModelAgent.build_cache_engine",
    reason="Caches are made on 'cuda'. For this call and thread, that names the vendor's device.",
    remove_when=_FROM_BACKEND,
)
def cache_on_device(original: Callable[[Any], None], self: BaseModelAgent) -> None:
    from dlpatch.engines.shared.cuda import CudaMeansDevice

    with CudaMeansDevice(active.context()):
        original(self)


@pack.wrap(
    f"{_ENGINE}.model_agent:BaseModelAgent.warmup",
    reason="The warm-up makes its inputs on 'cuda', and writes a full batch into one cache slot. One "
    "sequence is enough to try every kernel and to capture the graphs.",
    remove_when=_FROM_BACKEND,
)
def warm_up_one_sequence(original: Callable[[Any], None], self: BaseModelAgent) -> None:
    from dlpatch.engines.shared.cuda import CudaMeansDevice
    from dlpatch.engines.shared.resources.warm_up import warm_up

    config, self.cache_config = self.cache_config, copy.copy(self.cache_config)
    self.cache_config.max_batches = 1
    try:
        with CudaMeansDevice(active.context()):
            warm_up(active.context(), lambda: original(self), self.model_config.vocab_size)
    finally:
        self.cache_config = config


@pack.wrap(
    "lmdeploy.pytorch.engine.engine:Engine.from_pretrained",
    reason="A pipeline loads in one thread and runs in another. Each has its own OpenMP workers, so GNU "
    "OpenMP sees more threads than cores, and puts them to sleep between any two ops.",
    remove_when="One thread loads and runs the model.",
)
def release_loading_threads(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    engine = original(*args, **kwargs)
    active.context().device.release_threads()
    return engine
