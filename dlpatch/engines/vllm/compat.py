"""The differences between vLLM's releases that are no patch of their own, each with its range.

This module does not import vLLM.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from dlpatch.engines.shared.releases import Member, is_installed
from dlpatch.engines.vllm.pack import (
    CACHE_GROUPS,
    EXPERTS,
    IMAGES,
    LATENT_ATTENTION,
    OWN_RUNNER,
    PROMPT_EMBEDDINGS,
    pack,
)
from dlpatch.engines.vllm.support import MISSING_ATTENTION_OPS, SUPPORT
from dlpatch.packs.patch import Feature

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray
    from torch import Tensor
    from vllm.config.model import ModelConfig

__all__ = [
    "ACTIVATION_SETTINGS",
    "ASSIGNED_DEVICES",
    "ATTENTION_INSTANCES",
    "BLOCK_COPIES",
    "CACHE_GROUP_SPEC",
    "DBO_SCHEDULE",
    "ENCODER_INPUT_UPDATES",
    "HEAD_DTYPE",
    "LAST_STEP_REQUESTS",
    "LAYER_CACHE_SPEC",
    "MASKED_TOKENS",
    "NORMALISES_ON_DEVICE",
    "OUTPUT_INDEX",
    "PACKED_LOGPROBS",
    "PROMPT_EMBEDS_OFFSET",
    "PROMPT_LOGPROB_START",
    "PROMPT_LOGPROB_TOKENS",
    "RESUMED_REQUESTS",
    "SETTINGS",
    "grammar_masks_by_row",
    "has_cache_groups",
    "has_own_runner",
    "moe_runner_and_experts",
    "mtp_hidden_states",
    "position_axes",
    "setting",
]


def _member(target: str, versions: str | None = None, feature: Feature | None = None) -> Member:
    return Member(pack.uses(f"vllm.{target}", versions=versions, feature=feature))


#: Cache blocks that the worker must copy before the step.
BLOCK_COPIES = _member("v1.core.sched.output:SchedulerOutput.kv_cache_block_copies", ">=0.26")
#: Images that the scheduler sends again, after it let the worker drop them.
ENCODER_INPUT_UPDATES = _member(
    "v1.core.sched.output:SchedulerOutput.encoder_input_updates", ">=0.33", IMAGES
)
#: Whether the model normalises an image's pixels, and not the processor.
NORMALISES_ON_DEVICE = _member("config.multimodal:MultiModalConfig.mm_device_do_normalize", ">=0.34", IMAGES)
#: Preempted requests that come back. Later releases send them as new requests.
RESUMED_REQUESTS = _member("v1.core.sched.output:CachedRequestData.resumed_req_ids", "<0.34")
#: Each request's index in a step's output. Later releases derive it themselves.
OUTPUT_INDEX = _member("v1.outputs:ModelRunnerOutput.req_id_to_index", "<0.34")
#: The logprobs of all outputs of a step. In earlier releases each output has its own.
PACKED_LOGPROBS = _member("v1.engine:EngineCoreOutputs.packed_logprobs", ">=0.36")
#: The description of a cache group. In later releases the group itself has the block size.
CACHE_GROUP_SPEC = _member("v1.kv_cache_interface:KVCacheGroupSpec.kv_cache_spec", "<0.35")
#: The physical devices that Ray, or the launcher of data-parallel engines, chose for this engine.
ASSIGNED_DEVICES = _member("config.parallel:ParallelConfig.assigned_physical_gpu_ids", ">=0.24")
#: What dual-batch overlap overlaps. Earlier releases overlap only all-to-all collectives.
DBO_SCHEDULE = _member("config.parallel:ParallelConfig.dbo_schedule", ">=0.35")
#: The dtype in which the logits are computed, if it is not the model's.
HEAD_DTYPE = _member("model_executor.layers.logits_processor:LogitsProcessor.head_dtype", ">=0.26")
#: The Transformers backend's attention layers, which later releases put inside the model.
ATTENTION_INSTANCES = _member("model_executor.models.transformers.base:Base.attention_instances", "<0.30")
LAYER_CACHE_SPEC = _member(
    "model_executor.layers.attention_layer_base:AttentionLayerBase.get_kv_cache_spec", "<0.35"
)
#: The requests of the last step, for which the scheduler does not send all tokens again.
LAST_STEP_REQUESTS = _member("v1.core.sched.scheduler:Scheduler.prev_step_scheduled_req_ids", "<0.34")
PROMPT_LOGPROB_START = _member("sampling_params:SamplingParams.prompt_logprob_start", ">=0.31")
PROMPT_LOGPROB_TOKENS = _member("sampling_params:SamplingParams.prompt_logprob_token_ids", ">=0.31")
#: Tokens that no request may sample.
MASKED_TOKENS = _member("config.model:ModelConfig.masked_token_ids", ">=0.35")
#: The position of the first embedding that a request brings.
PROMPT_EMBEDS_OFFSET = _member(
    "v1.core.sched.output:NewRequestData.prompt_embeds_offset", ">=0.36", PROMPT_EMBEDDINGS
)
#: Whether LoRA will wrap a layer's experts.
ADAPTS_EXPERTS = _member(
    "model_executor.layers.fused_moe.config:FusedMoEConfig.is_lora_enabled", feature=EXPERTS
)
#: Adds the adapters of `kv_b_proj`, if it has any, to one of the two projections of latent attention.
LATENT_LORA = _member(
    "model_executor.layers.attention.mla_attention:MLAAttention._apply_lora_projection",
    ">=0.35",
    LATENT_ATTENTION,
)
#: The settings of the experts' activation, by name.
ACTIVATION_SETTINGS = {
    name: _member(f"model_executor.layers.fused_moe.config:FusedMoEConfig.{name}", versions, EXPERTS)
    for name, versions in {
        "swiglu_limit": None,
        "swiglu_alpha": ">=0.24",
        "swiglu_beta": ">=0.24",
        "activation_situ_beta": ">=0.27",
        "activation_situ_linear_beta": ">=0.27",
    }.items()
}
_POSITION_AXES = _member("config.model:ModelConfig.mrope_num_dims", ">=0.30")
# A mixture of experts is a layer that holds the weights and a runner, or a runner that holds the weights.
_MOE_RUNNER = _member("model_executor.layers.fused_moe.layer:FusedMoE.runner", "<0.24", EXPERTS)
_MOE_EXPERTS = _member(
    "model_executor.layers.fused_moe.runner.moe_runner:MoERunner.routed_experts", ">=0.24", EXPERTS
)

# The class at each path of a setting. See `support.py`.
_SETTING_HOLDERS = {
    "": "config.vllm:VllmConfig.",
    "attention": "v1.attention.selector:AttentionSelectorConfig.",
    "attention_config": "config.attention:AttentionConfig.",
    "aux_output_config": "config.aux_output:AuxOutputConfig.",
    "cache_config": "config.cache:CacheConfig.",
    "envs": "envs:",
    "model_config": "config.model:ModelConfig.",
    "model_config.multimodal_config": "config.multimodal:MultiModalConfig.",
    "offload_config.prefetch": "config.offload:PrefetchOffloadConfig.",
    "offload_config.uva": "config.offload:UVAOffloadConfig.",
    "offload_config": "config.offload:OffloadConfig.",
    "parallel_config": "config.parallel:ParallelConfig.",
    "sampling_params": "sampling_params:SamplingParams.",
}
_SETTING_RELEASES = {
    "attention.use_rswa": ">=0.30",
    "aux_output_config": ">=0.31",
    "aux_output_config.enabled": ">=0.31",
    "cache_config.sliding_window_cache_dtype": ">=0.36",
    "cache_config.use_replayssm": ">=0.27",
    "model_config.enable_return_routed_experts": "<0.31",
    "model_config.enable_trace_replay": ">=0.29",
    "model_config.is_diffusion": ">=0.24",
    "model_config.return_sampling_mask": ">=0.28",
    "model_share_config": ">=0.36",
    "parallel_config.enable_batch_sharded_sampling": ">=0.29",
    "parallel_config.enable_fault_tolerance": ">=0.27",
    "sampling_params.trace_decode_token_ids": ">=0.29",
    "watermark_config": ">=0.30",
}
# These begin at an object that the caller has, and not at `VllmConfig`.
_OTHER_ROOTS = ("attention", "envs", "sampling_params")


def _steps(setting: str) -> list[Member]:
    parts = setting.split(".")
    return [
        _member(
            _SETTING_HOLDERS[".".join(parts[:step])] + name,
            _SETTING_RELEASES.get(".".join(parts[: step + 1])),
        )
        for step, name in enumerate(parts)
        if step or name not in _OTHER_ROOTS
    ]


#: The members that lead to each setting that dlpatch refuses.
SETTINGS = {
    path: _steps(path)
    for path in (
        *(path for row in SUPPORT.refused().values() for path in row.settings),
        *(f"attention.{field}" for field in MISSING_ATTENTION_OPS),
    )
}


def has_own_runner() -> bool:
    """Tells whether dlpatch drives vLLM's own runner in this release, and not the frozen one in `lean`."""
    return is_installed("vllm", OWN_RUNNER)


def has_cache_groups() -> bool:
    """Tells whether the layers of a model can have block tables of their own in this release."""
    return is_installed("vllm", CACHE_GROUPS)


def setting(root: Any, path: str) -> Any:
    """Returns the value of a setting, or None if the release or the configuration lacks it."""
    for member in SETTINGS[path]:
        root = None if root is None else member.read(root)
    return root


def position_axes(model_config: ModelConfig) -> int:
    """Returns how many positions a token has in a multimodal rotary, or 0. Older releases know only 3."""
    return int(_POSITION_AXES.read(model_config, 3)) if model_config.uses_mrope else 0


def moe_runner_and_experts(module: Any) -> tuple[Any, Any] | None:
    """Returns the runner of a mixture of experts and the module with its weights. None for other modules."""
    holder = (_MOE_RUNNER if _MOE_RUNNER.exists else _MOE_EXPERTS).declaration.target
    wanted = holder.module, holder.path.partition(".")[0]
    if not any((cls.__module__, cls.__name__) == wanted for cls in type(module).__mro__):
        return None
    return _MOE_RUNNER.read(module, module), _MOE_EXPERTS.read(module, module)


def grammar_masks_by_row(masks: NDArray[np.int32], num_rows: Sequence[int]) -> NDArray[np.int32]:
    """Returns one grammar bitmask for each row of logits, given the number of rows of each request.

    Releases `>=0.33` give every request as many masks as the largest number of drafts needs.
    """
    import numpy as np

    if len(masks) == sum(num_rows):
        return masks
    stride = len(masks) // len(num_rows)
    return np.concatenate([masks[index * stride :][:count] for index, count in enumerate(num_rows)])


def mtp_hidden_states(output: Tensor | tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    """Returns the MTP layer's states for the logits and for its next step. They differ in `>=0.24`."""
    return output if isinstance(output, tuple) else (output, output)
