"""What works in vLLM under dlpatch, and what is refused.

A setting is a path from `VllmConfig`, from vLLM's variables (`envs.`) or from a request (`sampling_params.`).
`options.py` checks the first two kinds at the start, and `requests.py` checks each request.
`fields.py` checks the other fields of a server's requests, and `patches/calls.py` its control calls.
"""

from __future__ import annotations

from dlpatch.engines.shared.features import (
    DENSE,
    FEATURES,
    LATENT,
    MIXTURES,
    OTHER_ATTENTION,
    QUANTISED,
    RECURRENT,
    SPARSE,
    SPEECH,
    VISION,
)
from dlpatch.engines.shared.models import LAYER_KINDS
from dlpatch.engines.shared.support import WORKS, Absent, Refused, Support, Works

__all__ = ["MISSING_ATTENTION_OPS", "OTHER_UPDATES", "SUPPORT"]

#: Each field of vLLM's AttentionSelectorConfig that asks for an op which dlpatch lacks.
MISSING_ATTENTION_OPS = {
    "use_non_causal": "non-causal attention",
    "use_rswa": "reference sliding window attention",
}
OTHER_UPDATES = (
    "From vLLM 0.34 on, call `reload_weights`, or use a worker extension or a transfer engine of your own."
)
_NOT_IN_THE_RUNNER = "It needs kernels or libraries of CUDA's that have no stand-ins."
_OTHER_LAYOUTS = "They need CUDA's streams, or the cache in the layout of its kernels."
_OWN_RUNNER = "From 0.34 on."
_CACHE_GROUPS = "From 0.35 on."
_ANOTHER_MODEL = "Choose another model."


def _not_in_the_runner(title: str, *settings: str, remedy: str = "") -> Refused:
    return Refused(_NOT_IN_THE_RUNNER, remedy, settings, title=title)


_DEPLOYMENT: dict[str, Works | Refused] = {
    "lora": Works(f"{_OWN_RUNNER} Not in a vision tower. In latent attention's `kv_b_proj`, from 0.35 on."),
    "speculative_decoding": Works("Before 0.34, only with DeepSeek's MTP and without data parallelism."),
    "other_speculation": Works(
        f"{_OWN_RUNNER} Not with LongRoPE or a prefix language model.",
        title="Drafts from n-grams, MTP, EAGLE, EAGLE-3, a draft model, DFlash or Gemma 4's assistant",
    ),
    "other_drafters": Refused(
        "Their Triton kernels have no stand-ins.",
        title="Other drafters, such as suffix decoding and DSpark",
    ),
    "pooling": Works(f"{_OWN_RUNNER} For decoders, and for encoders whose attention has no window."),
    "quantised_cache": Refused(
        "Only a checkpoint's own int8 cache works, which needs no option, and `int8_per_token_head` for "
        "DeepSeek-V3.2 and GLM-5.",
        "Leave `kv_cache_dtype` at auto.",
        settings=("cache_config.sliding_window_cache_dtype",),
        example={"kv_cache_dtype": "fp8"},
    ),
    "pipeline_parallel": Works(_OWN_RUNNER),
    "async_scheduling": Works(
        f"{_OWN_RUNNER} It is off for a model with LongRoPE.", title="Async scheduling"
    ),
    "data_parallel": Works(
        "A mixture of experts needs the default all-to-all backend and no external launcher. "
        "With tensor parallelism, it needs 0.34 or later. Over Ray, it needs 0.35 or later."
    ),
    "expert_parallel": WORKS,
    "batch_overlap": Works("From 0.35 on, with tensor parallelism alone."),
    "all_to_all_overlap": Refused(
        "It needs DeepEP, NIXL or Mooncake, which need CUDA.",
        "Leave out `enable_dbo`, or use it with tensor parallelism alone in vLLM 0.35 or later.",
        example={"enable_dbo": True},
        title="Dual-batch overlap without tensor parallelism",
    ),
    "cache_offloading": Works("From 0.36 on, to the host's memory.", title="KV cache offloading"),
    "disaggregation": Works("From 0.36 on, over TCP or Mooncake. The nodes may have different ranks."),
    "generic_connectors": Works(
        "From 0.36 on.", title="Generic KV connectors, such as `ExampleConnector`, and your own"
    ),
    "other_connectors": Refused(
        _OTHER_LAYOUTS,
        example={"kv_transfer_config": {"kv_connector": "NixlConnector", "kv_role": "kv_both"}},
        title="KV connectors that need CUDA, such as NIXL, LMCache and the stores",
    ),
    "ray": Works("For a vendor that has a Ray resource, so not for `cpu`."),
    "model_overrides": WORKS,
    "decode_context_parallel": Works(
        "From 0.36 on. Not with windows, sinks, a checkpoint's own int8 cache or a KV connector.",
        title="Decode context parallelism",
    ),
    "context_parallel": _not_in_the_runner(
        "Prefill context parallelism", "parallel_config.prefill_context_parallel_size"
    ),
    "expert_balancing": Works(
        "From 0.36 on. Experts move between two steps, through the host.",
        title="Expert load balancing (EPLB)",
    ),
    "elastic_experts": _not_in_the_runner("Elastic expert parallelism", "parallel_config.enable_elastic_ep"),
    "fault_tolerance": _not_in_the_runner("Fault tolerance", "parallel_config.enable_fault_tolerance"),
    "microbatches": _not_in_the_runner(
        "Microbatches other than those of `enable_dbo`", "parallel_config.ubatch_size"
    ),
    "encoder_disaggregation": _not_in_the_runner(
        "Encoder cache transfer and encoder-only instances",
        "ec_transfer_config",
        "model_config.multimodal_config.mm_encoder_only",
    ),
    "weight_offloading": Refused(
        _NOT_IN_THE_RUNNER,
        settings=("offload_config.uva.cpu_offload_gb", "offload_config.prefetch.offload_group_size"),
        example={"cpu_offload_gb": 1},
        title="Weight offloading",
    ),
    "weight_updates": Works(
        f"{_OWN_RUNNER} By `reload_weights`, a worker extension, or a transfer engine: `inproc` or your own.",
        title="Updating weights in place",
    ),
    "cuda_weight_transfer": Refused(
        "They need NCCL, CUDA's libraries, or weights in the layout of CUDA's kernels.",
        example={"weight_transfer_config": {"backend": "nccl"}},
        title="Weight transfer by vLLM's other engines",
    ),
    "process_checkpoints": Refused(
        "They need CUDA's driver.",
        "Start the engine again instead.",
        title="Checkpoints of a worker's process",
    ),
    "model_sharing": _not_in_the_runner("Copying weights from another engine", "model_share_config"),
    "sleep_mode": Works(_OWN_RUNNER, title="Sleep mode"),
    "profiler": Works(
        f"{_OWN_RUNNER} Except on a device like CUDA's, it traces the host's calls alone.",
        title="The built-in profiler",
    ),
    "attention_backend": Refused(
        "Attention always runs on the vendor's kernels.",
        "Leave out `attention_backend`.",
        settings=("attention_config.backend",),
        title="Choosing an attention backend",
    ),
    "batch_invariance": Refused(
        "The vendors' kernels do not promise the same rounding in every batch.",
        "Unset VLLM_BATCH_INVARIANT.",
        settings=("envs.VLLM_BATCH_INVARIANT",),
        title="Batch invariance",
    ),
}

_INPUTS_AND_OUTPUTS: dict[str, Works | Refused] = {
    "allowed_token_ids": Works(title="Allowed tokens"),
    "logprob_token_ids": Works(title="Logprobs of named tokens"),
    "prompt_logprob_start": Works(title="Prompt logprobs from a position on (`prompt_logprob_start`)"),
    "logprobs_mode": Works(title="Raw or processed logits and logprobs (`logprobs_mode`)"),
    "prompt_embeds": Works(_OWN_RUNNER, title="Prompt embeddings"),
    "video_pruning": _not_in_the_runner("Video pruning", "model_config.multimodal_config.video_pruning_rate"),
    "logits_processors": Works(_OWN_RUNNER, title="Custom logits processors"),
    "watermarking": _not_in_the_runner("Watermarking", "watermark_config"),
    "sharded_sampling": _not_in_the_runner(
        "Batch-sharded sampling", "parallel_config.enable_batch_sharded_sampling"
    ),
    "sampling_mask": _not_in_the_runner("Returning the sampling mask", "model_config.return_sampling_mask"),
    "routed_experts": _not_in_the_runner(
        "Returning routed experts",
        "aux_output_config.enabled",
        "model_config.enable_return_routed_experts",
        remedy="Leave out `enable_return_routed_experts`.",
    ),
    "nan_counts": _not_in_the_runner(
        "Counting NaNs in logits",
        "envs.VLLM_COMPUTE_NANS_IN_LOGITS",
        remedy="Unset VLLM_COMPUTE_NANS_IN_LOGITS.",
    ),
    "trace_replay": _not_in_the_runner(
        "Trace replay", "model_config.enable_trace_replay", "sampling_params.trace_decode_token_ids"
    ),
    "thinking_budget": _not_in_the_runner("Thinking budget", "sampling_params.thinking_token_budget"),
    "prompt_logprob_token_ids": Works(_OWN_RUNNER, title="Prompt logprobs of named tokens"),
    "cached_prompt_logprobs": Refused(
        "The prefix cache keeps no logprobs.",
        "Leave out `skip_reading_prefix_cache`.",
        title="Prompt logprobs of a request that reads the prefix cache",
    ),
}

_MODELS: dict[str, Works | Absent | Refused] = {
    **dict.fromkeys([*VISION, *SPEECH], Works(_OWN_RUNNER)),
    **dict.fromkeys([*DENSE, *MIXTURES, *LATENT, "qwen2_vl", "qwen2_5_vl", *QUANTISED], WORKS),
    **dict.fromkeys([*RECURRENT, *SPARSE, *OTHER_ATTENTION, "qwen3_5_vision"], Works(_CACHE_GROUPS)),
    "quantising_at_load": Refused(
        "dlpatch has no op that quantises weights.",
        "Leave out `quantization`. The format of a quantised checkpoint is read from its files.",
        title="Quantising a float checkpoint at load",
    ),
    "deepseek_v4": Works("From 0.36 on. Text alone, and not V4.1.", title="DeepSeek-V4"),
    "pangu": Works("From 0.35 on.", title="PanguProMoE"),
    "other_encoders": Works(_OWN_RUNNER, title="Multimodal encoders other than Qwen2-VL's and Qwen2.5-VL's"),
    "encoder_decoder": Works(_CACHE_GROUPS, title="Encoder-decoder models, such as Whisper"),
    **{key: Works(_CACHE_GROUPS, title=title) for key, title in LAYER_KINDS.items()},
    "replayed_states": _not_in_the_runner(
        "Replaying recurrent states (ReplaySSM)", "cache_config.use_replayssm"
    ),
    "diffusion": _not_in_the_runner("Diffusion models", "model_config.is_diffusion", remedy=_ANOTHER_MODEL),
    "kv_sharing": _not_in_the_runner("Fast prefill with KV sharing", "cache_config.kv_sharing_fast_prefill"),
}

SUPPORT = Support("vLLM", {**dict.fromkeys(FEATURES, WORKS), **_INPUTS_AND_OUTPUTS, **_DEPLOYMENT, **_MODELS})
