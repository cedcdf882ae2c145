"""Sends vLLM's uses of CUDA and of `torch.accelerator` to the vendor's device."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache
from types import ModuleType
from typing import TYPE_CHECKING, Any

from dlpatch.engines.shared import active
from dlpatch.engines.vllm.pack import EXPERT_BALANCING, OWN_RUNNER, PIPELINES, models_of, pack

if TYPE_CHECKING:
    from torch import Tensor

_RUNNER = "vllm.v1.worker.gpu"
_ASKS_PLATFORM = "vLLM asks the platform."


@pack.add(
    "torch.accelerator:empty_cache",
    requires={"torch": "<2.9"},
    reason="vLLM's loader and shutdown call it, and this torch lacks it.",
    remove_when="Every vendor has torch 2.9 or later.",
)
@pack.replace(
    "torch.accelerator:empty_cache",
    requires={"torch": ">=2.9"},
    reason="vLLM's loader and shutdown call it on any platform, and it raises without an accelerator.",
    remove_when=_ASKS_PLATFORM,
)
def empty_device_cache() -> None:
    active.context().device.empty_cache()


@pack.add(
    "torch.accelerator:empty_host_cache",
    requires={"torch": "<2.12"},
    reason="vLLM's shutdown calls it, and this torch lacks it.",
    remove_when="Every vendor has torch 2.12 or later.",
)
@pack.replace(
    "torch.accelerator:empty_host_cache",
    requires={"torch": ">=2.12"},
    reason="vLLM's shutdown calls it on every platform, and it raises where torch has no accelerator.",
    remove_when=_ASKS_PLATFORM,
)
def empty_pinned_cache() -> None:
    """Does nothing, because the process is about to end."""


def redirect_cuda(original: ModuleType) -> object:
    from dlpatch.engines.shared.cuda import AcceleratorView

    return AcceleratorView(active.context())


for _module, _versions, _feature in (
    (f"{_RUNNER}.model_runner", OWN_RUNNER, None),
    (f"{_RUNNER}.async_utils", OWN_RUNNER, None),
    (f"{_RUNNER}.spec_decode.utils", OWN_RUNNER, None),
    (f"{_RUNNER}.structured_outputs", ">=0.34,<0.36", None),
    (f"{_RUNNER}.pp_utils", OWN_RUNNER, PIPELINES),
    ("vllm.distributed.eplb.eplb_state", ">=0.36", EXPERT_BALANCING),
    ("vllm.distributed.eplb.eplb_communicator", ">=0.36", EXPERT_BALANCING),
    ("vllm.distributed.eplb.eplb_utils", ">=0.36", EXPERT_BALANCING),
):
    pack.build(
        f"{_module}:torch",
        versions=_versions,
        feature=_feature,
        independent="The name stands for torch, which is not part of vLLM.",
        reason="This module uses CUDA's streams on any device. Only its own name `torch` changes.",
        remove_when=_ASKS_PLATFORM,
    )(redirect_cuda)
for _module in ("gemma4_mm", "gemma4_unified"):
    pack.build(
        f"vllm.model_executor.models.{_module}:torch",
        name="gemma4_free_memory",
        versions=">=0.35,<0.36",
        feature=models_of(_module),
        independent="The name stands for torch, which is not part of vLLM.",
        reason="The tower asks torch's accelerator for its free memory, which raises where there is none.",
        remove_when="Release 0.35 leaves the support window.",
    )(redirect_cuda)
pack.build(
    "vllm.distributed.weight_transfer.base:torch",
    name="transfer_weights_on_any_device",
    versions=OWN_RUNNER,
    independent="The name stands for torch, which is not part of vLLM.",
    reason="It waits for torch's accelerator after each update, which raises where there is none.",
    remove_when=_ASKS_PLATFORM,
)(redirect_cuda)


@pack.replace(
    f"{_RUNNER}.async_utils:stream",
    versions=OWN_RUNNER,
    independent="It only makes a stream the current one.",
    reason="It sets CUDA's stream on any device.",
    remove_when=_ASKS_PLATFORM,
)
def on_stream(to_stream: object, from_stream: object) -> AbstractContextManager[Any]:
    return _stream_setter()(to_stream)


@cache
def _stream_setter() -> Callable[[object], AbstractContextManager[Any]]:
    """It is looked up once, because every step needs it."""
    from dlpatch.engines.shared.cuda import CudaView

    return CudaView(active.context()).stream


@pack.replace(
    "torch:Tensor.record_stream",
    versions=OWN_RUNNER,
    requires={"has_streams": "no"},
    reason="The runner ties drafts and a pipeline's tokens to a stream, also on a device that has none.",
    remove_when=_ASKS_PLATFORM,
)
def record_no_stream(self: Tensor, stream: object) -> None:
    """Does nothing, because all work is done in order."""


@pack.replace(
    "vllm.utils.platform_utils:is_uva_available",
    versions=OWN_RUNNER,
    independent="It only probes the platform.",
    reason="vLLM takes pinned memory to mean that kernels can read the host's memory, as CUDA's can.",
    remove_when=_ASKS_PLATFORM,
)
def without_unified_addresses() -> bool:
    return False


@pack.build(
    "vllm.v1.worker.gpu_worker:HAS_TRITON",
    versions=OWN_RUNNER,
    independent="It only says whether Triton is installed.",
    reason="The worker refuses to start without Triton, even if its kernels have stand-ins.",
    remove_when="vLLM's runner has a torch path for a platform without Triton.",
)
def worker_without_triton(original: bool) -> bool:
    return True


def profile_any_device(original: dict[str, Any]) -> dict[str, Any]:
    return {active.context().vendor.device_type: original["cpu"]} | original


for _table in (
    "_DEFAULT_TORCH_PROFILER_ACTIVITIES",
    "_SUPPORTED_TORCH_PROFILER_ACTIVITIES",
    "_SUPPORTED_PROFILER_KINDS",
):
    pack.build(
        f"vllm.profiler.wrapper:{_table}",
        versions=OWN_RUNNER,
        reason="vLLM's profiler refuses a type of device that it does not know, though torch traces any.",
        remove_when=_ASKS_PLATFORM,
    )(profile_any_device)
