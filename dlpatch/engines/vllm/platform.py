"""vLLM's view of the vendor's device. The front end loads this too, so it must not initialise the device."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

import torch
import vllm.platforms
from vllm.platforms.interface import Platform, PlatformEnum
from vllm.utils import platform_utils

from dlpatch.engines.shared import active
from dlpatch.engines.shared.cuda import CudaView
from dlpatch.engines.vllm import combinations, compat, options
from dlpatch.engines.vllm.connectors.choice import adopt_connector
from dlpatch.engines.vllm.requests import check_request
from dlpatch.errors import UnsupportedError

if TYPE_CHECKING:
    from vllm.config import ParallelConfig, VllmConfig
    from vllm.pooling_params import PoolingParams
    from vllm.sampling_params import SamplingParams
    from vllm.v1.attention.backends.registry import AttentionBackendEnum
    from vllm.v1.attention.selector import AttentionSelectorConfig

__all__ = ["DlpatchPlatform", "adopt_current_platform"]

_vendor = active.context().vendor
# This teaches torch the name of the device.
_ = active.context().device


class DlpatchPlatform(Platform):
    """The platform that names dlpatch's worker, attention backends and communicator."""

    _enum = PlatformEnum.OOT
    # vLLM makes torch devices of both.
    device_name = device_type = _vendor.device_type
    dispatch_key = {"cpu": "CPU", "cuda": "CUDA"}.get(_vendor.device_type, "PrivateUse1")
    dist_backend = _vendor.collective_backend
    ray_device_key = _vendor.ray_resource or ""
    device_control_env_var = _vendor.visible_devices_variable or Platform.device_control_env_var
    # Collectives need to see every device of their node.
    ray_noset_device_env_vars = (f"RAY_EXPERIMENTAL_NOSET_{device_control_env_var}",)
    # vLLM compiles some helpers on their own. This backend needs no C++ compiler or Triton.
    simple_compile_backend = "eager"

    @property
    def supported_dtypes(self) -> list[torch.dtype]:
        return [getattr(torch, name) for name in active.context().limits.dtypes]

    @classmethod
    def get_device_name(cls, device_id: int = 0) -> str:
        return _vendor.name

    @classmethod
    def import_kernels(cls) -> None:
        """Imports nothing, because the wheel's compiled kernels are for NVIDIA GPUs."""

    @classmethod
    def is_pin_memory_available(cls) -> bool:
        return compat.has_own_runner() and active.context().capabilities.pinned_memory

    @classmethod
    def is_sleep_mode_available(cls) -> bool:
        return compat.has_own_runner()

    @classmethod
    def supports_eplb(cls) -> bool:
        return True

    @classmethod
    def check_and_update_eplb_config(cls, parallel_config: ParallelConfig) -> None:
        combinations.fit_balancing(parallel_config)
        super().check_and_update_eplb_config(parallel_config)

    @classmethod
    def set_device(cls, device: torch.device) -> None:
        """Binds the thread that fetches a step's output, since each thread has its own current device."""
        if not active.context().device.is_host:
            active.context().device.api.set_device(device.index)

    @classmethod
    def current_stream(cls) -> Any:
        return CudaView(active.context()).current_stream()

    @classmethod
    def get_current_memory_usage(cls, device: object = None) -> float:
        free, total = active.context().device.memory()
        return total - free

    @classmethod
    def manual_seed_all(cls, seed: int) -> None:
        """Does nothing. vLLM has just called `torch.manual_seed`, which seeds every device."""

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: VllmConfig) -> None:
        from vllm.config import CompilationMode, CUDAGraphMode

        # The kernels are fused already, and decode steps run in the vendor's graphs.
        vllm_config.compilation_config.mode = CompilationMode.NONE
        vllm_config.compilation_config.cudagraph_mode = CUDAGraphMode.NONE
        adopt_connector(vllm_config)

    @classmethod
    def check_and_update_config(cls, vllm_config: VllmConfig) -> None:
        if vllm_config.model_config is None:
            return
        options.check_config(vllm_config, active.context())
        options.fit_config(vllm_config, active.context())
        if vllm_config.parallel_config.worker_cls == "auto":
            folder = "worker" if compat.has_own_runner() else "lean"
            vllm_config.parallel_config.worker_cls = f"dlpatch.engines.vllm.{folder}.worker.Worker"

    @classmethod
    def update_block_size_for_backend(cls, vllm_config: VllmConfig) -> None:
        """Keeps the block size that `options.fit_config` chose by the vendor's limits."""

    @classmethod
    def support_hybrid_kv_cache(cls) -> bool:
        return compat.has_cache_groups()

    @classmethod
    def get_kv_cache_config_builder_cls(cls, vllm_config: VllmConfig) -> str:
        if not compat.has_cache_groups():
            return str(super().get_kv_cache_config_builder_cls(vllm_config))
        return "dlpatch.engines.vllm.groups.specs.Builder"

    @classmethod
    def get_attn_backend_cls(
        cls,
        selected_backend: AttentionBackendEnum,
        attn_selector_config: AttentionSelectorConfig,
        num_heads: int | None = None,
    ) -> str:
        options.check_attention(attn_selector_config)
        backend = "LatentBackend" if attn_selector_config.use_mla else "Backend"
        return f"dlpatch.engines.vllm.layers.attention.{backend}"

    @classmethod
    def get_device_communicator_cls(cls) -> str:
        return "dlpatch.engines.vllm.worker.communicator.Communicator"

    @classmethod
    def get_punica_wrapper(cls) -> str:
        return "dlpatch.engines.vllm.worker.adapters.Adapters"

    @classmethod
    def validate_request(cls, processed_inputs: Any, params: SamplingParams | PoolingParams) -> None:
        check_request(params)


def _forget_pinned_memory() -> None:
    """vLLM keeps the first platform's answer, in a cache and in a constant that many modules import."""
    platform_utils.is_pin_memory_available.cache_clear()
    for name, module in list(sys.modules.items()):
        if name.startswith("vllm.") and "PIN_MEMORY" in vars(module):
            vars(module)["PIN_MEMORY"] = platform_utils.is_pin_memory_available()


def adopt_current_platform() -> None:
    """Turns the platform that vLLM chose before it was patched into ours, in place."""
    current = vllm.platforms.current_platform
    if current.is_unspecified():
        current.__class__ = DlpatchPlatform
        _forget_pinned_memory()
    elif not isinstance(current, DlpatchPlatform):
        raise UnsupportedError(
            f"vLLM set itself up for {type(current).__name__} before dlpatch was imported, "
            f"so the vendor {_vendor.name} cannot take over. Import dlpatch first, or use `dlpatch run`."
        )
