"""Lowers the context to what the cache holds, and notes whether the user chose a share of the memory."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from dlpatch.engines.shared.resources.cache_size import report_lowered_context
from dlpatch.engines.shared.resources.defaults import as_default, is_default
from dlpatch.engines.vllm import launch
from dlpatch.engines.vllm.pack import pack

if TYPE_CHECKING:
    from vllm.config.vllm import VllmConfig
    from vllm.v1.engine.core import EngineCore

_SHARE = "gpu_memory_utilization"
_WITHOUT_0_33 = "Releases before 0.34 leave the support window."


@pack.wrap(
    "vllm.v1.engine.core:EngineCore._initialize_kv_caches",
    reason="vLLM does not start if the cache cannot hold the model's whole context.",
    remove_when="vLLM fits `max_model_len` to the cache when it is left out.",
)
def fit_context(original: Callable[[Any, Any], Any], self: EngineCore, vllm_config: VllmConfig) -> Any:
    from dlpatch.engines.vllm import options

    if options.chose_context(vllm_config):
        return original(self, vllm_config)
    model, cache = vllm_config.model_config, vllm_config.cache_config
    wanted, model.original_max_model_len = model.max_model_len, options.FIT_TO_CACHE
    result = original(self, vllm_config)
    block_size = cache.block_size * vllm_config.parallel_config.decode_context_parallel_size
    usable = (cache.num_gpu_blocks - options.RESERVED_BLOCKS) * block_size
    # Older releases count the reserved block, and could never finish a request of the full length.
    if 0 < model.max_model_len - usable <= options.RESERVED_BLOCKS * block_size:
        model.max_model_len = usable
        self.collective_rpc("update_max_model_len", args=(usable,))
    report_lowered_context(wanted, model.max_model_len, "kv_cache_memory_bytes")
    return result


@pack.wrap(
    "vllm.entrypoints.llm:LLM.__init__",
    versions="<0.34",
    reason="It passes its own default share of the memory on, as if the user had chosen it.",
    remove_when=_WITHOUT_0_33,
)
def mark_default_share(original: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
    default = inspect.signature(original).parameters[_SHARE].default
    original(self, *args, **{_SHARE: as_default(default)} | kwargs)


@pack.wrap(
    "vllm.engine.arg_utils:EngineArgs.create_engine_config",
    versions="<0.34",
    reason="In the configuration, the default share of the memory looks like one that the user chose.",
    remove_when=_WITHOUT_0_33,
)
def note_default_share(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    config, share = original(self, *args, **kwargs), getattr(self, _SHARE)
    # A field or a flag that was left out holds the very object of the class. An equal number does not.
    is_left_out = is_default(share) or share is getattr(type(self), _SHARE)
    launch.notes(config)["chose_memory_share"] = not is_left_out
    return config
