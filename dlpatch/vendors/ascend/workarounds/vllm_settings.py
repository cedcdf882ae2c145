"""What becomes of vllm-ascend's own settings: the keys of its `additional_config`, and its variables."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from dlpatch.env import TRANSPORT_ADDRESS
from dlpatch.errors import UnsupportedError
from dlpatch.vendors.ascend.affinity import AFFINITY_VARIABLE

__all__ = ["KEYS", "notices", "refuse_other_results", "take_int8_caches", "variables"]

_PREFIX = "VLLM_ASCEND_"
_BINDING = "enable_cpu_binding"
_EVERY_DRAFT_IS_CHECKED = "A draft is accepted only if the model would have drawn it."
_NO_INVARIANCE = "The kernels do not promise the same rounding in every batch, or as in training."
# These change the tokens, so they are refused when they are on.
_OTHER_RESULTS = {
    "rejection_sampler_config.enable_block_verify": _EVERY_DRAFT_IS_CHECKED,
    "rejection_sampler_config.enable_entropy_verify": _EVERY_DRAFT_IS_CHECKED,
    "rl_config.enable_batch_invariant": _NO_INVARIANCE,
    "rl_config.enable_training_consistency": _NO_INVARIANCE,
}
_INT8_LATENT, _INT8_INDEX = "enable_sparse_sfa_c8", "enable_sparse_li_c8"
_INT8_FAMILIES = ("deepseek_v32", "glm_moe_dsa")
# The keys and variables that change only speed, memory or logs, by the reason why they have no effect.
_NO_EFFECT = {
    "nothing is compiled, and decode steps run in dlpatch's own graphs": """
    ascend_compilation_config ascend_fusion_config enable_npugraph_ex enable_static_kernel fuse_muls_add
    torchair_graph_config xlite_graph_config
    """,
    "dlpatch chooses each op and layout by the chip and by CANN's version": """
    c8_enable_reshape_optim enable_kv_nz enable_mlapo enable_prefill_optimizations enable_weight_nz_layout
    enable_transpose_kv_cache_by_block pa_shape_list weight_nz_mode weight_prefetch_config
    VLLM_ASCEND_ENABLE_BATCH_MEMCPY VLLM_ASCEND_ENABLE_DENSE_OPTIMIZE VLLM_ASCEND_ENABLE_MLAPO
    VLLM_ASCEND_ENABLE_NZ VLLM_ASCEND_ENABLE_PREFETCH_MLP VLLM_ASCEND_ENABLE_TOPK_OPTIMIZE
    VLLM_ASCEND_FUSION_OP_TRANSPOSE_KV_CACHE_BY_BLOCK
    """,
    "layers are split between ranks as vLLM splits them, and run on one stream": """
    enable_dsa_cp enable_flashcomm1 enable_fused_mc2 enable_mc2_hierarchy_comm enable_multistream_moe
    enable_prefill_mc2 enable_reduce_sample enable_shared_expert_dp finegrained_tp_config
    lmhead_tensor_parallel_size mega_moe_max_tokens mix_placement multistream_dsv4_dsa_overlap
    multistream_overlap_shared_expert VLLM_ASCEND_ENABLE_FLASHCOMM1 VLLM_ASCEND_ENABLE_FUSED_MC2
    VLLM_ASCEND_ENABLE_MATMUL_ALLREDUCE
    """,
    "only vLLM's own `--enable-eplb` moves experts": """
    algorithm_execution_interval dynamic_eplb eplb_config expert_heat_collection_interval gate_eplb
    init_redundancy_expert num_iterations_eplb_update num_wait_worker_iterations DYNAMIC_EPLB
    """,
    "vLLM's own scheduler runs": """
    ascend_scheduler_config dynamic_spec_config enable_balance_scheduling profiling_chunk_config
    recompute_scheduler_enable scheduler_config short_request_first_config VLLM_ASCEND_BALANCE_SCHEDULING
    """,
    "the whole cache stays on the device": "sparse_kv_offload_config",
    "dlpatch starts neither msprobe nor msMonitor, and logs with vLLM": """
    ascend_log_path dump_config dump_config_path msmonitor_use_daemon MSMONITOR_USE_DAEMON
    """,
    "sleep and new weights need no such switch. For the routes, set VLLM_SERVER_DEV_MODE=1": """
    refresh rl_config
    """,
    "it tunes something that is off": "rejection_sampler_config",
    "this model has no such cache": f"{_INT8_LATENT} {_INT8_INDEX}",
}
_REASONS = {name: reason for reason, names in _NO_EFFECT.items() for name in names.split()}
_UNKNOWN = "dlpatch knows no such variable"

#: The keys of `additional_config` that this module answers for.
KEYS = frozenset((_BINDING, *(name for name in _REASONS if name.islower())))


def refuse_other_results(config: Mapping[str, Any]) -> None:
    """Raises `UnsupportedError` if a key is on that would change the tokens."""
    for path, reason in _OTHER_RESULTS.items():
        value: Any = config
        for key in path.split("."):
            value = value.get(key) if isinstance(value, Mapping) else None
        if _is_on(value):
            raise UnsupportedError(
                f"dlpatch does not support vllm-ascend's `{path}`, which changes the results. {reason} "
                "Leave it out of `additional_config`."
            )


def take_int8_caches(config: Mapping[str, Any], engine_config: Any) -> dict[str, Any]:
    """Sets vLLM's own options for the int8 caches that are asked for. Returns the keys that are left."""
    model = engine_config.model_config.hf_text_config
    asked = [key for key in (_INT8_LATENT, _INT8_INDEX) if _is_on(config.get(key))]
    # vllm-ascend too leaves DeepSeek-V4's compressed caches as they are.
    is_compressed = hasattr(model, "compress_ratios") or hasattr(model, "compress_rates")
    if not asked or not hasattr(model, "index_topk") or is_compressed:
        return dict(config)
    if model.model_type not in _INT8_FAMILIES:
        raise UnsupportedError(
            f"dlpatch supports vllm-ascend's `{asked[0]}` only for DeepSeek-V3.2 and GLM-5, and not for "
            f"{model.model_type}. Leave it out of `additional_config`."
        )
    if _INT8_LATENT in asked:
        engine_config.cache_config.cache_dtype = "int8_per_token_head"
    if _INT8_INDEX in asked:
        engine_config.attention_config.indexer_kv_dtype = "int8"
    return {key: value for key, value in config.items() if key not in asked}


def variables(config: Mapping[str, Any], environment: Mapping[str, str]) -> dict[str, str]:
    """Returns the variables that do here what the settings ask for."""
    found = {} if _is_on(config.get(_BINDING, True)) else {AFFINITY_VARIABLE: "0"}
    # Commands for several hosts name each host's address only there.
    if (host := environment.get("HCCL_IF_IP", "").strip()) and not environment.get("VLLM_HOST_IP"):
        found[TRANSPORT_ADDRESS.name] = f"[{host}]" if ":" in host else host
    return found


def notices(config: Mapping[str, Any], environment: Mapping[str, str]) -> Iterator[str]:
    """Yields a sentence for each reason why settings that are on have no effect."""
    given = {key: value for key, value in config.items() if key in KEYS - {_BINDING}}
    for name, value in sorted(environment.items()):
        if name.startswith(_PREFIX) or (name.isupper() and name in _REASONS):
            given[name] = value
    by_reason: dict[str, list[str]] = {}
    for name in (name for name, value in given.items() if _is_on(value)):
        by_reason.setdefault(_REASONS.get(name, _UNKNOWN), []).append(f"`{name}`")
    for reason, names in by_reason.items():
        verb = "has" if len(names) == 1 else "have"
        yield f"vllm-ascend's {', '.join(names)} {verb} no effect here: {reason}."


def _is_on(value: Any) -> bool:
    if isinstance(value, Mapping):
        return any(map(_is_on, value.values()))
    # Launch scripts often write a switch as text.
    return value.strip().lower() not in ("", "0", "false") if isinstance(value, str) else bool(value)
