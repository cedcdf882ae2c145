"""What becomes of each of vLLM's engine arguments, from 0.34 on. This module does not import vLLM."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from dlpatch.engines.shared.arguments import Arguments, changed_fields

__all__ = ["ARGUMENTS", "notices"]

_NO_COMPILER = "nothing is compiled, and decode steps run in the vendor's own graphs"
# The arguments that have no effect, by the reason.
_NO_EFFECT = {
    _NO_COMPILER: """
    cudagraph_capture_sizes cudagraph_metrics enable_layerwise_nvtx_tracing jit_monitor_mode
    jit_monitor_verbose max_cudagraph_capture_size optimization_level sleep_mode_offload_cudagraph
    """,
    "it chooses or tunes CUDA's kernels and libraries, and the vendor's run instead": """
    all2all_timeout_seconds attention_config disable_cascade_attn disable_custom_all_reduce
    disable_nccl_for_dp_synchronization enable_flashinfer_autotune enable_nccl_comm_suspend ir_op_priority
    kernel_config linear_backend lora_split_k_reduction mm_encoder_attn_backend mm_encoder_attn_dtype
    mm_encoder_fp8_scale_path mm_encoder_fp8_scale_save_every_wrap mm_encoder_fp8_scale_save_margin
    mm_encoder_fp8_scale_save_path moe_backend monokernel ray_workers_use_nsight sleep_mode_backend
    enable_mamba_cache_stochastic_rounding gdn_prefill_backend kda_decode_backend kda_prefill_backend
    mamba_backend mamba_cache_philox_rounds mamba_config mamba_prefill_backend mamba_ssu_algorithm
    sparse_indexer_topk_backend specialize_active_lora use_fp64_gumbel
    """,
    "the cache is sized and laid out by dlpatch's rule": """
    mamba_block_size mm_ipc_gpu_memory_gb skip_mm_profiling
    """,
    "the ranks always gather their queries and reduce-scatter their results": """
    dcp_comm_backend dcp_q_replicate
    """,
    "it belongs to a feature or a kind of model that is refused": """
    cpu_offload_params
    diffusion_config ec_events_config ec_manager_config elastic_ep_max_dp_size enable_hc_sp
    engram_config fault_tolerance_config kv_cache_dtype_skip_layers
    offload_backend offload_num_in_group offload_params offload_prefetch_step replayssm_buffer_len
    swa_bounded_replay video_pruning_method
    """,
}
# Setting one of these stops the start, with its name. See `support.py`.
_REFUSED = """
    use_replayssm
    attention_backend aux_output_config checkpoint_prepare_on_startup cpu_offload_gb
    ec_transfer_config enable_batch_sharded_sampling enable_cumem_allocator
    enable_elastic_ep enable_extensible_kv_cache enable_fault_tolerance
    enable_return_routed_experts enable_tower_connector_lora enable_trace_replay
    kv_sharing_fast_prefill mm_encoder_only model_share_config offload_group_size
    prefill_context_parallel_size return_sampling_mask ubatch_size video_pruning_rate watermark_config
    """
# These work. `options.py` and `combinations.py` refuse some of their values.
_WORKING = """
    cp_kv_cache_interleave_size dcp_kv_cache_interleave_size decode_context_parallel_size
    kv_offloading_backend kv_offloading_size
    enable_eplb eplb_config kv_transfer_config max_async_kv_loads_per_step max_num_inflight_kv_loads
    enable_mixed_moe_lora_format enable_moe_shared_loras max_expert_lora_rank weight_transfer_config
    _api_process_count _api_process_rank additional_config aggregate_engine_logging all2all_backend
    allow_deprecated_quantization allowed_local_media_path allowed_media_domains async_scheduling
    async_scheduling_depth block_size cache_aware_admission_threshold cache_aware_admission_window
    code_revision collect_detailed_traces compilation_config config_format convert
    cpu_distributed_timeout_seconds custom_histogram_buckets data_parallel_address data_parallel_backend
    data_parallel_coordinator_startup_timeout_seconds data_parallel_external_lb data_parallel_hybrid_lb
    data_parallel_multi_port_external_lb data_parallel_rank data_parallel_rpc_port data_parallel_size
    data_parallel_size_local data_parallel_start_rank dbo_decode_token_threshold dbo_prefill_token_threshold
    dbo_schedule default_mm_loras device_ids disable_chunked_mm_input disable_log_stats
    disable_sliding_window distributed_executor_backend distributed_timeout_seconds download_dir
    dp_sync_interval dtype enable_chunked_prefill enable_dbo enable_ep_weight_filter enable_expert_parallel
    enable_log_requests enable_logging_iteration_details enable_lora enable_lora_embedding_modules
    enable_mfu_metrics enable_mm_embeds enable_mm_processor_stats enable_prefill_hold enable_prefix_caching
    enable_prompt_embeds enable_shm_tensor_arena enable_sleep_mode encoder_cache_size enforce_eager
    expert_placement_strategy fail_on_environ_validation fully_sharded_loras generation_config
    gpu_memory_utilization hf_config_path hf_overrides hf_token ignore_patterns interleave_mm_strings
    io_processor_plugin kv_cache_dtype kv_cache_memory_bytes kv_cache_metrics kv_cache_metrics_sample
    kv_events_config language_model_only limit_mm_per_prompt load_format log_config_file log_level
    logging_config logits_processors logprobs_mode long_prefill_token_threshold
    long_prefill_token_threshold_adaptive lora_dtype lora_target_modules masked_token_ids master_addr
    master_port max_cpu_loras max_logprobs max_lora_cls_labels max_lora_rank max_loras max_model_len
    max_num_active_seqs max_num_batched_tokens max_num_queued_reqs max_num_queued_tokens
    max_num_scheduled_tokens max_num_seqs max_parallel_loading_workers media_io_kwargs
    mm_device_do_normalize mm_encoder_tp_mode mm_hasher_algorithm mm_processor_cache_gb
    mm_processor_cache_type mm_processor_device mm_processor_kwargs mm_shm_cache_buffer_name
    mm_shm_cache_max_object_size_mb mm_tensor_ipc model model_class_overrides model_impl
    model_loader_extra_config model_weights nnodes node_rank num_gpu_blocks_override numa_bind
    numa_bind_cpus numa_bind_nodes otlp_traces_endpoint override_generation_config
    per_request_spec_decode_metrics performance_mode pipeline_parallel_size pooler_config
    pp_microbatch_min_tokens prefill_hold_max_wait prefill_hold_ttft_weight prefill_schedule_interval
    disable_hybrid_kv_cache_manager enable_mamba_shared_prefix_checkpoint mamba_cache_dtype mamba_cache_mode
    mamba_ssm_cache_dtype
    prefix_cache_retention_interval prefix_caching_hash_algo prefix_match_unit profiler_config
    pt_load_map_location quantization quantization_config reasoning_config reasoning_parser
    reasoning_parser_plugin release_weight_page_cache renderer_num_workers revision runner
    safetensors_load_strategy safetensors_prefetch_block_size safetensors_prefetch_num_threads scheduler_cls
    scheduler_reserve_full_isl scheduling_policy seed served_model_name show_hidden_metrics_for_version
    shuffle_safetensors_files shutdown_timeout skip_tokenizer_init sleep_preserve_parameter_names
    spec_method spec_model spec_tokens speculative_config stream_interval structured_outputs_config
    tensor_parallel_size tokenizer tokenizer_mode tokenizer_revision tokens_only trust_remote_code
    use_tqdm_on_load watchdog_config watermark worker_cls worker_extension_cls
    """

ARGUMENTS = Arguments(no_effect=_NO_EFFECT, refused=_REFUSED.split(), working=_WORKING)


def notices(arguments: Any) -> Iterator[str]:
    """Yields a sentence for each thing that is set in `EngineArgs` and has no effect, or may have none."""
    yield from ARGUMENTS.notices(
        name
        for name in changed_fields(arguments)
        if name != "attention_config" or not _asks_only_for_int8(arguments.attention_config)
    )
    # This class fills in some of its fields by itself.
    given, plain = arguments.compilation_config, type(arguments.compilation_config)()
    if keys := [key for key in changed_fields(given) if getattr(given, key) != getattr(plain, key)]:
        yield f"In `compilation_config`, {_listed(keys)} no effect here: {_NO_COMPILER}."
    additional = arguments.additional_config
    if isinstance(additional, dict) and (keys := [key for key in additional if key != "dlpatch"]):
        yield f"In `additional_config`, {_listed(keys)} no effect here: such keys are for another platform."


def _asks_only_for_int8(attention: Any) -> bool:
    given = (
        attention
        if isinstance(attention, dict)
        else {key: vars(attention)[key] for key in changed_fields(attention)}
    )
    return given == {"indexer_kv_dtype": "int8"}


def _listed(keys: list[str]) -> str:
    return ", ".join(f"`{key}`" for key in keys) + (" has" if len(keys) == 1 else " have")
