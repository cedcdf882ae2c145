"""What becomes of each of lmdeploy's options. This module does not import lmdeploy."""

from __future__ import annotations

from collections.abc import Iterable

from dlpatch.engines.lmdeploy.support import SUPPORT
from dlpatch.engines.shared.arguments import Arguments
from dlpatch.env import logger

__all__ = ["ARGUMENTS", "TURBOMINDS", "check_turbominds", "report"]

_NO_EFFECT = {
    "decode steps run in the vendor's own graphs, and prefills in none": """
    cudagraph_capture_batch_sizes piecewise_cudagraph_max_tokens
    """,
}
# These work. `options.py` refuses some of their values.
_WORKING = """
    adapters attn_tp_size block_size cache_max_entry_count custom_module_map device_type
    disable_vision_encoder distributed_executor_backend dllm_block_length dllm_confidence_threshold
    dllm_denoising_steps dllm_unmasking_strategy download_dir dp dp_rank dtype eager_mode empty_init
    enable_eplb enable_metrics enable_microbatch enable_mp_engine enable_prefix_caching
    enable_return_routed_experts enable_transfer_obj_ref ep hf_overrides kernel_block_size kv_transfer_config
    language_model_only logprobs_mode max_batch_size max_prefill_token_num migration_backend mlp_tp_size
    model_format moe_tp_size mp_engine_backend num_cpu_blocks num_gpu_blocks prefill_interval
    prefix_cache_decode_state_interval prefix_cache_state_budget quant_policy revision role session_len
    thread_safe tp
    """

#: The fields of `PytorchEngineConfig`.
ARGUMENTS = Arguments(no_effect=_NO_EFFECT, refused=SUPPORT.refused_settings(), working=_WORKING)

#: The options that only TurboMind has. lmdeploy drops them without a word when it takes the PyTorch engine.
TURBOMINDS = Arguments(
    no_effect={
        "it is TurboMind's, and the PyTorch engine runs instead": """
        async_ cache_checkpoint_interval cache_chunk_size cache_generation cache_prompt
        cache_prompt_boundary_skip communicator gemm_input_dtype max_prefill_iters moe_a2a_backend
        num_tokens_per_iter
        """
    },
    # To drop one of these would change the answers, or the devices that are used.
    refused="""
    attn_cp_size attn_dp_size cp device_num devices dist_init_addr mlp_dp_size nnodes node_rank outer_dp_size
    rope_scaling_factor use_logn_attn
    """.split(),  # noqa: SIM905
    working="cache_block_seq_len",
)


def report(arguments: Arguments, given: Iterable[str]) -> None:
    for notice in arguments.notices(given):
        logger.warning("%s", notice)


def check_turbominds(given: Iterable[str]) -> None:
    """Refuses or reports each of the given options that the PyTorch engine lacks."""
    own = [name for name in given if name not in ARGUMENTS.classed]
    for name in TURBOMINDS.refused.intersection(own):
        SUPPORT.refuse(f"TurboMind's option `{name}`", "The PyTorch engine, which runs here, lacks it.")
    report(TURBOMINDS, own)
