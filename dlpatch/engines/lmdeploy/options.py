"""Fitting a `PytorchEngineConfig` to the active vendor."""

from __future__ import annotations

import copy
import logging
import os
from typing import Any

from dlpatch.engines.lmdeploy.support import refuse
from dlpatch.engines.shared import active
from dlpatch.env import logger
from dlpatch.errors import UnsupportedError

__all__ = ["DEFAULT_DEVICE", "device_type_for", "fitted", "ray_resource"]


DEFAULT_DEVICE = "cuda"
_DEFAULT_CACHE_SHARE = 0.8
_DEFAULT_BLOCK_SIZE = 64

# Options that ask for a feature whenever they are set. Not every release has all of them.
_SWITCHES = {
    "adapters": "LoRA",
    "quant_policy": "a quantised KV cache",
    "enable_microbatch": "micro-batching",
    "enable_eplb": "expert load balancing",
    "empty_init": "starting without weights",
    "kv_transfer_config": "an external KV connector",
    "dllm_block_length": "diffusion language models",
}


def device_type_for(requested: str) -> str:
    """The vendor's name. Raises `UnsupportedError` if `requested` names another device."""
    name = active.context().vendor.name
    if requested not in (DEFAULT_DEVICE, name):
        raise UnsupportedError(
            f"lmdeploy was given device_type={requested!r}, but dlpatch drives the vendor {name!r}. Leave "
            f"the option out, or choose the vendor with DLPATCH_VENDOR or `dlpatch run --vendor`."
        )
    return name


def ray_resource() -> str:
    """The Ray resource that counts the vendor's devices. Raises `UnsupportedError` if there is none."""
    vendor = active.context().vendor
    if vendor.ray_resource is None:
        raise refuse(f"the Ray executor on {vendor.name}", "Use distributed_executor_backend='mp'.")
    return vendor.ray_resource


def fitted(config: Any) -> Any:
    """A copy within the vendor's limits. Raises `UnsupportedError` for an option that cannot work."""
    _refuse_features(config)
    config = copy.copy(config)
    config.device_type = device_type_for(config.device_type)
    _check_dtype(config.dtype)
    _choose_executor(config)
    _fit_block_size(config)
    _fit_cache_share(config)
    return config


def _refuse_features(config: Any) -> None:
    for option, feature in _SWITCHES.items():
        if getattr(config, option, None):
            raise refuse(f"{feature} ({option})")
    if config.dp > 1 or config.ep > 1:
        raise refuse("data or expert parallelism (dp, ep)", "Use tp, or start several servers.")
    if config.role.name != "Hybrid" and (
        config.tp > 1 or config.distributed_executor_backend not in (None, "uni")
    ):
        raise refuse("disaggregation with several ranks a node (role with tp)", "Use one rank for each node.")
    if config.role.name != "Hybrid" and config.migration_backend.name == "Mooncake":
        raise refuse("migration by Mooncake", "Leave it out, and give the proxy --migration-protocol TCP.")
    if config.enable_mp_engine and config.mp_engine_backend != "mp":
        raise refuse(f"mp_engine_backend={config.mp_engine_backend!r}")
    if "memory_model_path" in (config.hf_overrides or ()):
        raise refuse("MemDecode (memory_model_path)", "Leave it out of hf_overrides.")


def _choose_executor(config: Any) -> None:
    devices = active.context().device.count()
    executor = config.distributed_executor_backend or os.environ.get("LMDEPLOY_EXECUTOR_BACKEND")
    if executor is None and config.tp > 1:
        # Ray only for more than one machine: it is optional, and does not find every vendor's devices.
        executor = "ray" if config.tp > devices and active.context().vendor.ray_resource else "mp"
    if executor == "ray":
        ray_resource()
    elif config.tp > devices:
        raise UnsupportedError(f"tp={config.tp} needs {config.tp} devices, and this machine has {devices}.")
    config.distributed_executor_backend = executor


def _check_dtype(dtype: str) -> None:
    dtypes = active.context().limits.dtypes
    if dtype != "auto" and dtype not in dtypes:
        raise refuse(
            f"dtype={dtype!r} on {active.context().vendor.name}", f"Choose from: {', '.join(dtypes)}."
        )


def _fit_block_size(config: Any) -> None:
    wanted = getattr(config, "kernel_block_size", config.block_size)
    size = active.context().limits.block_size(wanted)
    if size != wanted:
        level = logging.INFO if wanted == _DEFAULT_BLOCK_SIZE else logging.WARNING
        logger.log(level, "%s takes cache blocks of %d tokens, not %d", config.device_type, size, wanted)
        # A cache that was sized in blocks keeps its size in tokens.
        config.num_gpu_blocks = -(-config.num_gpu_blocks * config.block_size // size)
        config.block_size = config.kernel_block_size = size


def _fit_cache_share(config: Any) -> None:
    device = active.context().device
    budget = device.default_cache_bytes()
    if budget is not None and config.cache_max_entry_count == _DEFAULT_CACHE_SHARE:
        free, _ = device.memory()
        config.cache_max_entry_count = min(_DEFAULT_CACHE_SHARE, budget / max(free, 1))
