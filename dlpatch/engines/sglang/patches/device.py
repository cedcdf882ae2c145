"""Where SGLang asks torch, or the host, for what it should ask its platform."""

from __future__ import annotations

from typing import Any

from dlpatch.engines.sglang.pack import Original, pack
from dlpatch.engines.shared import active

# Its functions move between the modules that it re-exports.
_UTILS = "sglang.srt.utils"


@pack.replace(
    f"{_UTILS}:is_cuda", reason="Where torch sees a CUDA device, SGLang imports kernels built for NVIDIA's."
)
def no_cuda_backend() -> bool:
    return False


@pack.replace(
    f"{_UTILS}:get_device", reason="SGLang prefers any accelerator that torch sees to the platform's device."
)
def platform_device(device_id: int | None = None) -> str:
    from sglang.srt import platforms

    return str(platforms.current_platform.get_device(device_id))


@pack.replace(
    f"{_UTILS}:is_host_cpu_arm64",
    reason="On an Arm host, SGLang binds threads and reduces across ranks through sgl_kernel.",
)
def no_arm_backend() -> bool:
    return False


@pack.replace(
    f"{_UTILS}:get_available_gpu_memory",
    reason="SGLang bypasses the platform for the devices that it knows, and ignores a cgroup limit.",
)
def free_gigabytes(
    device: str, gpu_id: int, distributed: bool = False, empty_cache: bool = True, cpu_group: Any = None
) -> float:
    if empty_cache:
        active.context().device.empty_cache()
    free = active.context().device.memory()[0]
    return (_least_across(cpu_group, free) if distributed else free) / 2**30


def _least_across(group: Any, value: int) -> int:
    import torch

    least = torch.tensor(value, device="cpu")
    torch.distributed.all_reduce(least, op=torch.distributed.ReduceOp.MIN, group=group)
    return int(least)


@pack.wrap(
    "sglang.srt.mem_cache.kv_cache_configurator:KVCacheConfigurator._profile_available_bytes",
    reason="SGLang gives the cache nearly all free memory, which a device shared with other programs lacks.",
)
def default_cache_size(original: Original, self: Any, *args: Any, **kwargs: Any) -> int:
    from sglang.srt.distributed.parallel_state import get_world_group
    from sglang.srt.runtime_context import get_server_args

    available: int = original(self, *args, **kwargs)
    given, default = get_server_args(), active.context().device.default_cache_bytes()
    if default is None or given.max_total_tokens or given.mem_fraction_static:
        return available
    return _least_across(get_world_group().cpu_group, min(available, default))


@pack.wrap(
    "sglang.srt.distributed.bootstrap:init_parallel_runtime",
    reason="The vendor gives each rank its device, or its share of the host's cores.",
)
def bind_rank(original: Original, **kwargs: Any) -> None:
    from sglang.srt.runtime_context import get_device, get_parallel

    active.context().device.bind(get_device().gpu_id, get_parallel().tp_size)
    original(**kwargs)


@pack.replace(
    "sglang.srt.utils.numa_utils:init_threads_binding",
    reason="SGLang demands a NUMA node for each CPU rank, for a binding that only sgl_kernel applies.",
)
def no_numa_binding(*, numa_index: int, world_size: int) -> None:
    return None


@pack.wrap(
    "sglang.srt.distributed.parallel_state:GroupCoordinator.__init__",
    versions="<0.5.23",
    reason="These releases put the groups of an out-of-tree platform on the CPU.",
)
def group_device(original: Original, self: Any, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)
    self.device, self.device_module = active.context().device.torch_device, active.context().device.api


@pack.replace(
    "sglang.srt.configs.update_config:adjust_config_with_unaligned_cpu_tp",
    reason="SGLang pads a CPU model's sizes for its AMX kernels, and only their loader pads the weights.",
)
def no_amx_padding(model_config: Any, load_config: Any, tp_size: int) -> Any:
    return model_config
