"""Patches for the places where SGLang asks torch or the host, and should ask its platform."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from dlpatch.engines.sglang.pack import pack
from dlpatch.engines.shared import active

if TYPE_CHECKING:
    from sglang.srt.configs.load_config import LoadConfig
    from sglang.srt.configs.model_config import ModelConfig

# The targets name this package, because their definitions move between the modules that it re-exports.
_UTILS = "sglang.srt.utils"
_CPU_PATHS_ASK_PLATFORM = "SGLang takes its own CPU paths only on its built-in CPU platform."


@pack.replace(
    f"{_UTILS}:is_cuda",
    independent="It only probes the device.",
    reason="Where torch sees a CUDA device, SGLang imports kernels that are built for NVIDIA's.",
    remove_when="SGLang leaves its CUDA backend off when an out-of-tree platform drives the device.",
)
def no_cuda_backend() -> bool:
    return False


@pack.replace(
    f"{_UTILS}:get_device",
    independent="It only probes the device.",
    reason="SGLang prefers any accelerator that torch sees to the platform's device.",
    remove_when="get_device asks an out-of-tree platform first.",
)
def platform_device(device_id: int | None = None) -> str:
    from sglang.srt import platforms

    return str(platforms.current_platform.get_device(device_id))


@pack.replace(
    f"{_UTILS}:is_host_cpu_arm64",
    independent="It only probes the host.",
    reason="On an Arm host, SGLang binds threads and reduces across ranks through sgl_kernel.",
    remove_when=_CPU_PATHS_ASK_PLATFORM,
)
def no_arm_backend() -> bool:
    return False


@pack.wrap(
    "sglang.srt.layers.rotary_embedding.factory:get_rope_wrapper",
    reason="On a CPU, it builds only the rotary embedding that SGLang's AMX kernel has.",
    remove_when=_CPU_PATHS_ASK_PLATFORM,
)
def any_rotary(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return original(*args, **kwargs | {"device": None})


@pack.wrap(
    "sglang.srt.distributed.bootstrap:init_parallel_runtime",
    reason="The vendor gives each rank its device, or its share of the host's cores and memory.",
    remove_when="SGLang tells the platform each worker's rank and the number of ranks on the machine.",
)
def bind_rank(original: Callable[..., None], **kwargs: Any) -> None:
    from sglang.srt.runtime_context import get_device, get_parallel

    ranks = get_parallel()
    on_this_node = max(1, ranks.dp_size * ranks.pp_size * ranks.tp_size // ranks.nnodes)
    active.context().device.bind(get_device().gpu_id, on_this_node)
    original(**kwargs)


@pack.replace(
    "sglang.srt.utils.numa_utils:init_threads_binding",
    independent="The vendor binds the threads.",
    reason="SGLang demands a NUMA node for each CPU rank, for a binding that only sgl_kernel applies.",
    remove_when=_CPU_PATHS_ASK_PLATFORM,
)
def no_numa_binding(*, numa_index: int, world_size: int) -> None:
    return None


@pack.wrap(
    "sglang.srt.distributed.parallel_state:GroupCoordinator.__init__",
    versions="<0.5.23",
    reason="These releases put the groups of an out-of-tree platform on the CPU.",
    remove_when="Releases before 0.5.23 leave the support window.",
)
def group_device(original: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)
    device = active.context().device
    self.device, self.device_module = device.torch_device, device.api


@pack.replace(
    "sglang.srt.configs.update_config:adjust_config_with_unaligned_cpu_tp",
    independent="It only serves SGLang's own CPU kernels.",
    reason="SGLang pads a CPU model's sizes for its AMX kernels, and only their loader pads the weights.",
    remove_when=_CPU_PATHS_ASK_PLATFORM,
)
def no_amx_padding(model_config: ModelConfig, load_config: LoadConfig, tp_size: int) -> Any:
    return model_config
