"""Decides what runs for each connector that `kv_transfer_config` names."""

from __future__ import annotations

from importlib.util import find_spec
from inspect import getclosurevars
from typing import TYPE_CHECKING, Any

from dlpatch.engines.shared.releases import is_installed
from dlpatch.engines.vllm import pack
from dlpatch.engines.vllm.disaggregation import settings
from dlpatch.engines.vllm.support import SUPPORT
from dlpatch.env import logger
from dlpatch.errors import ConfigurationError

if TYPE_CHECKING:
    from vllm.config import KVTransferConfig, VllmConfig

__all__ = ["adopt_connector"]

_MULTI, _EXAMPLE = "MultiConnector", "ExampleConnector"
_OFFLOADING = ("OffloadingConnector", "SimpleCPUOffloadConnector")
_GENERIC = (_MULTI, _EXAMPLE, *_OFFLOADING, "DecodeBenchConnector", "PrefillBenchConnector")
#: The packages whose Mooncake connectors dlpatch's own stands in for.
_MAKERS = ("vllm", "mooncake")
_CHOOSE = f"Choose one of {', '.join((*settings.NAMES, *_GENERIC))}."


def adopt_connector(config: VllmConfig) -> None:
    """Call it before vLLM looks the connector up. Raises `UnsupportedError` for one that cannot run."""
    if config.cache_config.kv_offloading_size is not None:
        _name_offloading(config)
    if (transfer := config.kv_transfer_config) is not None:
        transfer.kv_connector_module_path = _module_for(transfer, config)


def _name_offloading(config: VllmConfig) -> None:
    if (given := config.kv_transfer_config) and given.kv_connector not in (None, *_OFFLOADING):
        raise ConfigurationError(
            f"`kv_offloading_size` would put another connector in the place of {given.kv_connector}. "
            "Name both in the `connectors` of a MultiConnector instead."
        )
    # vLLM itself does this only after the platform has checked the options.
    config._post_init_kv_transfer_config()


def _module_for(transfer: KVTransferConfig, config: VllmConfig) -> str | None:
    name, module = transfer.kv_connector, transfer.kv_connector_module_path
    if module == settings.MODULE:
        return settings.MODULE
    package = module and module.partition(".")[0]
    # A command may name the module of another platform's plugin, which is not installed here.
    is_users = package and package not in _MAKERS and (name not in settings.NAMES or find_spec(package))
    if not is_users and name not in (*settings.NAMES, *_GENERIC) and not _is_from_a_plugin(name):
        SUPPORT.require("other_connectors", f"This is {name}. {_CHOOSE}")
    if is_installed("vllm", "<0.36"):
        SUPPORT.refuse("KV connectors before vLLM 0.36", "Upgrade vLLM, or leave out `kv_transfer_config`.")
    if not is_users and name in settings.NAMES:
        pack.DISAGGREGATION.require()
        settings.check_settings(transfer)
        return settings.MODULE
    pack.CONNECTORS.require()
    if name == _MULTI:
        _adopt_children(transfer.kv_connector_extra_config, config)
    else:
        _check_generic(transfer, config)
    return None if module is None else str(module)


def _is_from_a_plugin(name: str) -> bool:
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    loader = KVConnectorFactory._registry.get(name)
    # The loader knows its module without importing it, which would fail for most of vLLM's own.
    module = getclosurevars(loader).nonlocals.get("module_path", "") if loader else None
    return module is not None and module.partition(".")[0] not in _MAKERS


def _adopt_children(extra: dict[str, Any], config: VllmConfig) -> None:
    from vllm.config import KVTransferConfig

    children = extra.get("connectors")
    if not (children and isinstance(children, list) and all(isinstance(each, dict) for each in children)):
        raise ConfigurationError(
            "MultiConnector would save nothing. List its `connectors` in `kv_connector_extra_config`."
        )
    for child in children:
        child["kv_connector_module_path"] = _module_for(KVTransferConfig(**child), config)


def _check_generic(transfer: KVTransferConfig, config: VllmConfig) -> None:
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    name, extra = transfer.kv_connector, transfer.kv_connector_extra_config
    kind = KVConnectorFactory.get_connector_class(transfer)
    if kind.kv_cache_access(transfer):
        SUPPORT.require(
            "other_connectors", f"{name} gives the cache's memory to a network card or a process."
        )
    if name in _OFFLOADING:
        _check_offloading(name, extra, config)
    elif layout := kind.get_required_kvcache_layout(config):
        SUPPORT.require("other_connectors", f"{name} needs the layout {layout}.")
    if name == _EXAMPLE:
        _fit_example(config)


def _check_offloading(name: str, extra: dict[str, Any], config: VllmConfig) -> None:
    if name == "SimpleCPUOffloadConnector" and not config.cache_config.enable_prefix_caching:
        raise ConfigurationError(f"{name} would save nothing without prefix caching. Switch that on.")
    plain = {"spec_name": "CPUOffloadingSpec", "kv_offload_backend": "cpu", "canonical_layout": False}
    for key in (key for key, value in plain.items() if extra.get(key, value) != value):
        SUPPORT.refuse(
            f"{name} with `{key}` set to {extra[key]}", "Leave that out, to use the host's memory."
        )


def _fit_example(config: VllmConfig) -> None:
    """It names its files by the prompt's tokens alone, and writes them in the prompt's first step."""
    model, scheduler = config.model_config, config.scheduler_config
    if config.parallel_config.tensor_parallel_size > 1 or config.lora_config or model.enable_prompt_embeds:
        SUPPORT.refuse(
            f"{_EXAMPLE} with tensor parallelism, LoRA or prompt embeddings",
            "Different caches would share a file. Choose OffloadingConnector.",
        )
    if scheduler.enable_chunked_prefill:
        logger.info("Chunked prefill is off, since %s saves only a prompt's first step.", _EXAMPLE)
    scheduler.enable_chunked_prefill, scheduler.long_prefill_token_threshold = False, 0
    scheduler.max_num_batched_tokens = max(scheduler.max_num_batched_tokens, model.max_model_len)
