"""Checks vLLM's configuration before any worker starts, and fits it to the vendor's limits."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from vllm import envs

from dlpatch.engines.shared.context import Context
from dlpatch.engines.shared.models import is_prefix_model
from dlpatch.engines.shared.releases import is_installed
from dlpatch.engines.vllm import combinations, compat, launch, pack
from dlpatch.engines.vllm.context_parallel import settings as context_parallel
from dlpatch.engines.vllm.disaggregation import settings as disaggregation
from dlpatch.engines.vllm.groups import int8
from dlpatch.engines.vllm.lean import limits as lean_limits
from dlpatch.engines.vllm.multimodal import options as multimodal
from dlpatch.engines.vllm.rope_lengths import length_rule
from dlpatch.engines.vllm.support import MISSING_ATTENTION_OPS, SUPPORT
from dlpatch.env import logger
from dlpatch.errors import UnsupportedError

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.config.cache import CacheConfig
    from vllm.config.parallel import ParallelConfig
    from vllm.v1.attention.selector import AttentionSelectorConfig

__all__ = [
    "FIT_TO_CACHE",
    "RESERVED_BLOCKS",
    "check_attention",
    "check_config",
    "chose_context",
    "fit_config",
]

#: The `max_model_len` by which vLLM takes the longest context that the cache holds.
FIT_TO_CACHE = -1
#: vLLM's block pool keeps a null block.
RESERVED_BLOCKS = 1
_FLOAT_DTYPES = ("float32", "float16", "bfloat16")


def check_config(config: VllmConfig, context: Context) -> None:
    """Raises `UnsupportedError` if the configuration asks for something that cannot run."""
    SUPPORT.check_settings(lambda setting: _is_set(config, setting), lambda path: path.rpartition(".")[2])
    if not compat.has_own_runner():
        lean_limits.check_config(config)
    elif config.lora_config:
        combinations.check_lora(config)
    if (
        config.model_config.is_hybrid or config.model_config.is_attention_free
    ) and not compat.has_cache_groups():
        raise UnsupportedError(lean_limits.refusal("recurrent_state", "0.35"))
    # Until then, vLLM's only definitions of it are made of GPU kernels.
    if config.model_config.hf_text_config.model_type == "kimi_linear" and is_installed("vllm", "<0.36"):
        SUPPORT.refuse("Kimi-Linear before vLLM 0.36", "Upgrade vLLM.")
    if config.parallel_config.enable_eplb:
        combinations.check_balancing(config)
    combinations.check_weight_transfer(config)
    context_parallel.check_config(config)
    multimodal.check_config(config)
    if config.kv_transfer_config:
        disaggregation.check_config(config)
    _check_drift(config)
    _check_limits(config, context)
    _check_speculation(config)
    _check_parallelism(config.parallel_config, config.model_config.is_moe, context)


def fit_config(config: VllmConfig, context: Context) -> None:
    """Changes the options that depend on the vendor's kernels or on dlpatch's model runner."""
    cache = config.cache_config
    _fit_blocks(cache, _pooled_run(config), context)
    rule = length_rule(config.model_config.hf_text_config)
    if not compat.has_own_runner():
        lean_limits.fit_config(config)
    elif rule and rule.switches and config.scheduler_config.async_scheduling:
        logger.info(
            "Async scheduling is off, since LongRoPE must stop a request at the very token that outgrows it."
        )
        config.scheduler_config.async_scheduling = False
    context_parallel.fit_config(config)
    multimodal.fit_config(config)
    if is_prefix_model(config.model_config.hf_text_config) or multimodal.sees_whole_prompt(
        config.model_config
    ):
        scheduler, length = config.scheduler_config, config.model_config.max_model_len
        scheduler.enable_chunked_prefill = cache.enable_prefix_caching = False
        scheduler.long_prefill_token_threshold = 0
        scheduler.max_num_batched_tokens = max(scheduler.max_num_batched_tokens, length)
    launch.notes(config)


def _pooled_run(config: VllmConfig) -> int:
    """Returns how many tokens a compressed cache pools at most, or 1."""
    return math.lcm(*(getattr(config.model_config.hf_text_config, "compress_rates", None) or {}).values())


def _fit_blocks(cache: CacheConfig, run: int, context: Context) -> None:
    """Gives a block a size that the vendor takes, and that holds whole runs."""
    size = math.lcm(context.limits.block_size(math.lcm(cache.block_size, run)), run)
    if size != context.limits.block_size(size):
        SUPPORT.refuse_op(f"cache blocks of {size} tokens on the vendor {context.vendor.name}")
    if size != cache.block_size and cache.user_specified_block_size:
        logger.warning("`block_size` is raised to %d, because this model pools runs of %d tokens.", size, run)
    cache.block_size = size


def chose_context(config: VllmConfig) -> bool:
    """Tells whether the user named the length of the context."""
    return config.model_config.original_max_model_len not in (None, FIT_TO_CACHE)


def check_attention(selector: AttentionSelectorConfig) -> None:
    """Raises `UnsupportedError` if a layer asks for a kind of attention that has no op."""
    from vllm.config import get_current_vllm_config

    speculation = get_current_vllm_config().speculative_config
    for field, op in MISSING_ATTENTION_OPS.items():
        # A block of DFlash's drafts runs as rows of one token.
        is_served = field == "use_non_causal" and speculation and speculation.method == "dflash"
        if compat.setting(selector, f"attention.{field}") and not is_served:
            SUPPORT.refuse_op(op)


def _is_set(config: VllmConfig, setting: str) -> bool:
    if setting.startswith("sampling_params."):
        return False
    value = compat.setting(envs if setting.startswith("envs.") else config, setting)
    # One rank is no parallelism.
    return bool(value) and not (setting.endswith("_parallel_size") and value == 1)


def _check_drift(config: VllmConfig) -> None:
    """Raises `DriftError` for a feature whose seams have changed in this release."""
    model = config.model_config
    is_needed = {
        pack.BATCH_OVERLAP: config.parallel_config.enable_dbo,
        pack.EXPERTS: model.is_moe,
        pack.IMAGES: model.multimodal_config and not model.multimodal_config.language_model_only,
        pack.LATENT_ATTENTION: model.use_mla,
        pack.LORA: config.lora_config,
        pack.PIPELINES: config.parallel_config.pipeline_parallel_size > 1,
        pack.PROMPT_EMBEDDINGS: model.enable_prompt_embeds,
        pack.RECURRENT_STATE: model.is_hybrid or model.is_attention_free,
        pack.SPECULATION: config.speculative_config,
        pack.STRICT_THINKING: model.tokenizer_mode == "ergo",
    }
    for feature in filter(is_needed.get, is_needed):
        feature.require()


def _check_limits(config: VllmConfig, context: Context) -> None:
    limits, cache = context.limits, config.cache_config
    choose = f"On the vendor {context.vendor.name}, choose one of"
    dtype = str(config.model_config.dtype).removeprefix("torch.")
    if dtype not in limits.dtypes:
        SUPPORT.refuse(f"the dtype {dtype}", f"{choose} {', '.join(limits.dtypes)}.")
    int8.check_config(config)
    if cache.cache_dtype not in ("auto", dtype) and not int8.rounds_latent(config):
        if cache.cache_dtype not in _FLOAT_DTYPES:
            SUPPORT.require("quantised_cache")
        SUPPORT.refuse(
            f"a {cache.cache_dtype} KV cache for a {dtype} model", "Leave `kv_cache_dtype` at auto."
        )
    size = math.lcm(cache.block_size, _pooled_run(config))
    if cache.user_specified_block_size and limits.block_size(size) != size:
        sizes = ", ".join(map(str, limits.block_sizes))
        SUPPORT.refuse(f"the block size {cache.block_size}", f"{choose} {sizes}.")


def _check_speculation(config: VllmConfig) -> None:
    speculation = config.speculative_config
    if speculation is None:
        return
    # These accept drafts that the model would not have drawn.
    if (method := speculation.rejection_sample_method) in ("synthetic", "fly"):
        SUPPORT.refuse(f"{method} acceptance of drafts", "Leave out `rejection_sample_method`.")
    if compat.has_own_runner():
        combinations.check_speculation(config)


def _check_parallelism(parallel: ParallelConfig, is_moe: bool, context: Context) -> None:
    default_executor = "Use the default executor."
    executors = (parallel.distributed_executor_backend, parallel.data_parallel_backend)
    if "ray" in executors and not context.vendor.ray_resource:
        SUPPORT.refuse(
            "the Ray executor",
            f"It needs an accelerator resource, and the vendor {context.vendor.name} has none. "
            + default_executor,
        )
    if parallel.data_parallel_backend == "ray" and is_installed("vllm", "<0.35"):
        SUPPORT.refuse("data parallelism over Ray before vLLM 0.35", "Leave out `data_parallel_backend`.")
    if parallel.enable_dbo and compat.DBO_SCHEDULE.read(parallel) != "all-reduce-overlap":
        SUPPORT.require("all_to_all_overlap")
    if parallel.data_parallel_size > 1 and is_moe:
        if parallel.all2all_backend != "allgather_reducescatter":
            SUPPORT.refuse(
                f"the all-to-all backend {parallel.all2all_backend}",
                "It needs CUDA libraries. Leave out `all2all_backend`.",
            )
        if "external_launcher" in executors:
            SUPPORT.refuse("data parallelism under an external launcher", default_executor)
