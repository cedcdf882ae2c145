"""What the adapter does not do, refused by name at start-up or per request."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NoReturn

from vllm import envs
from vllm.exceptions import VLLMValidationError

from dlpatch.engines.shared import active
from dlpatch.errors import UnsupportedError

if TYPE_CHECKING:
    from vllm.config import VllmConfig

# A setting of VllmConfig that switches the feature on. Releases without the setting lack the feature.
_SWITCHES = {
    "lora_config": "LoRA",
    "kv_transfer_config": "KV cache transfer and offloading",
    "ec_transfer_config": "encoder cache transfer",
    "weight_transfer_config": "weight transfer",
    "watermark_config": "watermarking",
    "profiler_config.profiler": "the built-in profiler",
    "model_config.is_encoder_decoder": "encoder-decoder models, which need a cross-attention op",
    "model_config.is_hybrid": "hybrid models, which need state-space or linear attention ops",
    "model_config.is_attention_free": "attention-free models, which need state-space ops",
    "model_config.is_diffusion": "diffusion models",
    "model_config.logits_processors": "custom logits processors",
    "model_config.enable_prompt_embeds": "prompt embeddings",
    "model_config.enable_return_routed_experts": "returning routed experts",
    "model_config.enable_trace_replay": "trace replay",
    "model_config.return_sampling_mask": "returning the sampling mask",
    "aux_output_config.enabled": "auxiliary outputs",
    "cache_config.kv_offloading_size": "KV cache transfer and offloading",
    "cache_config.kv_sharing_fast_prefill": "fast prefill with KV sharing",
    "offload_config.uva.cpu_offload_gb": "weight offloading",
    "offload_config.prefetch.offload_group_size": "weight offloading",
    "attention_config.backend": "choosing an attention backend: the vendor's kernels serve",
    "parallel_config.enable_eplb": "expert load balancing (EPLB)",
    "parallel_config.enable_elastic_ep": "elastic expert parallelism",
    "parallel_config.enable_fault_tolerance": "fault tolerance",
    "parallel_config.enable_batch_sharded_sampling": "batch-sharded sampling",
    "parallel_config.ubatch_size": "microbatches other than those of `enable_dbo`",
    "model_config.multimodal_config.video_pruning_rate": "video pruning",
    "model_config.multimodal_config.mm_encoder_only": "encoder-only instances",
}

# A setting of ParallelConfig that must stay 1.
_PARALLELISMS = {
    "pipeline_parallel_size": "pipeline parallelism",
    "decode_context_parallel_size": "decode context parallelism",
    "prefill_context_parallel_size": "prefill context parallelism",
}

# A field of AttentionSelectorConfig, and the op that such a layer needs.
_ATTENTION_KINDS = {
    "use_sparse": "sparse attention",
    "has_sink": "attention with sinks",
    "use_mm_prefix": "attention that is bidirectional over images",
    "use_non_causal": "non-causal attention",
    "use_rswa": "reference sliding window attention",
}

_VISION_MODELS = ("qwen2_vl", "qwen2_5_vl")

_REQUEST_OPTIONS = ("thinking_token_budget", "prompt_logprob_token_ids", "trace_decode_token_ids")


def refuse(feature: str, remedy: str = "") -> NoReturn:
    raise UnsupportedError(f"{_sentence(feature)} {remedy}".rstrip())


def refuse_op(op: str, layer: str) -> NoReturn:
    refuse(f"this model: {layer} needs an op for {op}")


def check_config(config: VllmConfig) -> None:
    for setting, feature in _SWITCHES.items():
        if _lookup(config, setting):
            refuse(feature, f"It is switched on by `{setting}`.")
    for setting, feature in _PARALLELISMS.items():
        if getattr(config.parallel_config, setting, 1) > 1:
            refuse(feature, f"Leave `{setting}` at 1.")
    if envs.VLLM_COMPUTE_NANS_IN_LOGITS:
        refuse("counting NaNs", "Unset VLLM_COMPUTE_NANS_IN_LOGITS.")
    if envs.VLLM_BATCH_INVARIANT:
        refuse("batch invariance", "Unset VLLM_BATCH_INVARIANT.")
    if config.model_config.runner_type != "generate":
        refuse("pooling models (embedding, scoring, classification)")
    _check_limits(config)
    _check_modalities(config.model_config)
    _check_speculation(config)
    _check_parallelism(config)


def check_attention(selector: Any) -> None:
    for field, op in _ATTENTION_KINDS.items():
        if getattr(selector, field, False):
            refuse_op(op, "its attention")


def check_request(prompt: Any, params: Any) -> None:
    """Raises the error that vLLM's server answers with status 400."""
    # Older releases check only the upper bound, and the lookup of a negative id would end the engine.
    if (lowest := min(prompt.get("prompt_token_ids") or (), default=0)) < 0:
        raise VLLMValidationError(f"Token id {lowest} is out of vocabulary")
    for option in _REQUEST_OPTIONS:
        if getattr(params, option, None) is not None:
            raise VLLMValidationError(_sentence(f"`{option}`"), parameter=option)
    if getattr(params, "prompt_logprobs", None) is not None and not params.skip_reading_prefix_cache:
        raise VLLMValidationError(_sentence("prompt logprobs with `skip_reading_prefix_cache=False`"))


def _check_limits(config: VllmConfig) -> None:
    limits, cache = active.context().limits, config.cache_config
    dtype = str(config.model_config.dtype).removeprefix("torch.")
    if dtype not in limits.dtypes:
        refuse(f"dtype {dtype}", f"Choose one of {', '.join(limits.dtypes)}.")
    if cache.cache_dtype not in ("auto", dtype):
        refuse(f"a KV cache in {cache.cache_dtype}", "Leave `kv_cache_dtype` at auto.")
    if cache.user_specified_block_size and limits.block_size(cache.block_size) != cache.block_size:
        refuse(f"block size {cache.block_size}", f"Choose one of {limits.block_sizes}.")


def _check_modalities(model: Any) -> None:
    kind = model.hf_config.model_type
    if (
        model.is_multimodal_model
        and kind not in _VISION_MODELS
        and not model.multimodal_config.language_model_only
    ):
        refuse(f"the encoders of {kind} models", "Pass `language_model_only` to serve text alone.")


def _check_speculation(config: VllmConfig) -> None:
    speculation = config.speculative_config
    if speculation is None:
        return
    if _lookup(speculation, "draft_model_config.architectures") != ["DeepSeekMTPModel"]:
        refuse(f"speculative decoding by {speculation.method}", "DeepSeek's MTP is supported.")
    if _lookup(speculation, "draft_model_config.hf_config.num_nextn_predict_layers") != 1:
        refuse("speculative decoding with several MTP layers")
    if _lookup(speculation, "rejection_sample_method") == "synthetic":
        refuse("synthetic acceptance of drafts")
    if config.parallel_config.data_parallel_size > 1:
        refuse("speculative decoding with data parallelism")


def _check_parallelism(config: VllmConfig) -> None:
    parallel = config.parallel_config
    executors = (parallel.distributed_executor_backend, parallel.data_parallel_backend)
    if "ray" in executors and not active.context().vendor.ray_resource:
        refuse("the Ray executor, which needs an accelerator resource", "Use the default executor.")
    if parallel.data_parallel_backend == "ray":
        refuse("data parallelism over Ray")
    if parallel.enable_dbo and _lookup(parallel, "dbo_schedule") != "all-reduce-overlap":
        refuse(
            "dual-batch overlap that needs DeepEP, NIXL or Mooncake",
            "It works with tensor parallelism alone, in releases that have `dbo_schedule`.",
        )
    if parallel.data_parallel_size > 1 and config.model_config.is_moe:
        if parallel.all2all_backend != "allgather_reducescatter":
            refuse(f"the all-to-all backend {parallel.all2all_backend}, which needs CUDA libraries")
        if parallel.tensor_parallel_size > 1:
            refuse("data and tensor parallelism together for a mixture of experts")
        if "external_launcher" in executors:
            refuse("data parallelism under an external launcher")


def _sentence(feature: str) -> str:
    return f"dlpatch on vendor {active.context().vendor.name} does not support {feature}."


def _lookup(holder: Any, path: str) -> Any:
    for name in path.split("."):
        holder = getattr(holder, name, None)
    return holder
