"""The differences between vLLM's releases that are no patch of their own, each with its range.

The code looks for a member instead of comparing versions, because a vendor's fork often keeps the version
number. The tests hold each range against the installed release. This module does not import vLLM.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from torch import Tensor

__all__ = [
    "ASSIGNED_DEVICES",
    "BLOCK_COPIES",
    "CACHE_GROUP_SPEC",
    "DBO_SCHEDULE",
    "ENCODER_INPUT_UPDATES",
    "HEAD_DTYPE",
    "OUTPUT_INDEX",
    "RESUMED_REQUESTS",
    "SETTING_RELEASES",
    "Member",
    "grammar_masks_by_row",
    "moe_runner_and_experts",
    "mtp_hidden_states",
    "position_axes",
    "setting",
]


@dataclass(frozen=True)
class Member:
    """A field or attribute of a vLLM class that only some releases have."""

    #: In the form `module:Class.member`.
    target: str
    versions: str

    @cached_property
    def name(self) -> str:
        return self.target.rpartition(".")[2]

    def read(self, holder: Any, default: Any = None) -> Any:
        """Returns the member of `holder`, or `default` in a release that lacks it."""
        return getattr(holder, self.name, default)


#: Cache blocks that the worker must copy before the step.
BLOCK_COPIES = Member("vllm.v1.core.sched.output:SchedulerOutput.kv_cache_block_copies", ">=0.26")
#: Images that the scheduler sends again, after it let the worker drop them.
ENCODER_INPUT_UPDATES = Member("vllm.v1.core.sched.output:SchedulerOutput.encoder_input_updates", ">=0.33")
#: Preempted requests that come back. Later releases send them as new requests.
RESUMED_REQUESTS = Member("vllm.v1.core.sched.output:CachedRequestData.resumed_req_ids", "<0.34")
#: Each request's index in a step's output. Later releases derive it themselves.
OUTPUT_INDEX = Member("vllm.v1.outputs:ModelRunnerOutput.req_id_to_index", "<0.34")
#: The description of a cache group. In later releases the group itself has the block size.
CACHE_GROUP_SPEC = Member("vllm.v1.kv_cache_interface:KVCacheGroupSpec.kv_cache_spec", "<0.35")
#: The physical devices that Ray, or the launcher of data-parallel engines, chose for this engine.
ASSIGNED_DEVICES = Member("vllm.config.parallel:ParallelConfig.assigned_physical_gpu_ids", ">=0.24")
#: What dual-batch overlap overlaps. Earlier releases overlap only all-to-all collectives.
DBO_SCHEDULE = Member("vllm.config.parallel:ParallelConfig.dbo_schedule", ">=0.35")
#: The dtype in which the logits are computed, if it is not the model's.
HEAD_DTYPE = Member("vllm.model_executor.layers.logits_processor:LogitsProcessor.head_dtype", ">=0.26")
# A mixture of experts is a layer that holds the weights and a runner, or a runner that holds the weights.
_MOE_RUNNER = Member("vllm.model_executor.layers.fused_moe.layer:FusedMoE.runner", "<0.24")
_MOE_EXPERTS = Member(
    "vllm.model_executor.layers.fused_moe.runner.moe_runner:MoERunner.routed_experts", ">=0.24"
)

#: The settings that dlpatch refuses and that only some releases have.
SETTING_RELEASES = {
    "attention.use_rswa": ">=0.30",
    "aux_output_config.enabled": ">=0.31",
    "model_config.enable_return_routed_experts": "<0.31",
    "model_config.enable_trace_replay": ">=0.29",
    "model_config.is_diffusion": ">=0.24",
    "model_config.return_sampling_mask": ">=0.28",
    "parallel_config.enable_batch_sharded_sampling": ">=0.29",
    "parallel_config.enable_fault_tolerance": ">=0.27",
    "sampling_params.prompt_logprob_token_ids": ">=0.31",
    "sampling_params.trace_decode_token_ids": ">=0.29",
    "watermark_config": ">=0.30",
}


def setting(holder: Any, path: str) -> Any:
    """Returns the value at a dotted path, or None in a release that lacks it. See `SETTING_RELEASES`."""
    for name in path.split("."):
        holder = getattr(holder, name, None)
    return holder


def position_axes(model_config: Any) -> int:
    """Returns how many positions a token has in a multimodal rotary, or 0. Older releases know only 3."""
    return int(getattr(model_config, "mrope_num_dims", 3)) if model_config.uses_mrope else 0


def moe_runner_and_experts(module: Any) -> tuple[Any, Any] | None:
    """Returns the runner of a mixture of experts and the module with its weights. None for other modules."""
    if not hasattr(module, "moe_config") or not hasattr(module, "router"):
        return None
    runner, experts = _MOE_RUNNER.read(module, module), _MOE_EXPERTS.read(module, module)
    # The runner inside a layer of 0.23 has a router too, but no experts.
    return None if runner is experts else (runner, experts)


def grammar_masks_by_row(masks: NDArray[np.int32], num_rows: Sequence[int]) -> NDArray[np.int32]:
    """Returns one grammar bitmask for each row of logits, given the number of rows of each request.

    Releases `>=0.33` give every request as many masks as the largest number of drafts needs.
    """
    if len(masks) == sum(num_rows):
        return masks
    stride = len(masks) // len(num_rows)
    return np.concatenate([masks[index * stride :][:count] for index, count in enumerate(num_rows)])


def mtp_hidden_states(output: Tensor | tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    """Returns the MTP layer's states for the logits and for its next step. They differ in `>=0.24`."""
    return output if isinstance(output, tuple) else (output, output)
