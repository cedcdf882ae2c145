"""Puts plain torch in place of the Triton kernels of vLLM's runner, where the vendor has no Triton.

Each line names what is replaced, its stand-in, and the kernels that it launches. Those are locked too, since
a kernel can change under the same launcher.
"""

from __future__ import annotations

import pkgutil
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from dlpatch.engines.shared.conditions import WITHOUT_TRITON
from dlpatch.engines.vllm import pack as features
from dlpatch.engines.vllm.context_parallel.settings import CONTEXT_PARALLELISM
from dlpatch.engines.vllm.pack import OWN_RUNNER, pack
from dlpatch.packs.patch import Feature

if TYPE_CHECKING:
    from vllm.v1.worker.gpu.block_table import BlockTables

__all__ = ["KERNELS"]

_RUNNER = "vllm.v1.worker.gpu"
_REMOVE_WHEN = "vLLM's runner has a torch path for a platform without Triton."

#: The kernels behind each stand-in, by the name of its patch.
KERNELS: dict[str, list[str]] = {}


def _stand_in(
    target: str, stand_in: str, kernels: str = "", feature: Feature | None = None, versions: str = OWN_RUNNER
) -> None:
    """Declares one. A target without `kernels` is itself a kernel, which vLLM launches on a grid."""
    target = target if target.startswith("vllm.") else f"{_RUNNER}.{target}"
    module = target.partition(":")[0]

    def load(original: Any) -> Any:
        function = pkgutil.resolve_name(f"dlpatch.engines.vllm.stand_ins.{stand_in}")
        if kernels:
            return function
        from vllm.triton_utils.dispatcher import KernelOverride

        return KernelOverride(original, function)

    name = f"stand_in_{stand_in.replace(':', '_').lower()}"
    pack.build(
        target,
        name=name,
        versions=versions,
        requires=WITHOUT_TRITON,
        feature=feature,
        reason="It needs Triton, which the vendor lacks.",
        remove_when=_REMOVE_WHEN,
    )(load)
    KERNELS[name] = [each if ":" in each else f"{module}:{each}" for each in kernels.split()] or [target]
    for kernel in KERNELS[name]:
        pack.watch(
            kernel, versions=versions, feature=feature, reason="A stand-in does what this kernel does."
        )


_stand_in("buffer_utils:StagedWriteTensor.apply_write", "tables:apply_write", "_apply_write_kernel")
_stand_in("buffer_utils:FusedStagedWriter.apply", "tables:apply_fused_writes", "_apply_write_kernel")
for _name in ("gather_block_tables", "compute_slot_mappings"):
    _stand_in(f"block_table:BlockTables.{_name}", f"tables:{_name}", f"_{_name}_kernel")
for _name in (
    "prepare_prefill_inputs",
    "prepare_pos_seq_lens",
    "combine_sampled_and_draft_tokens",
    "get_num_sampled_and_rejected",
    "post_update",
    "post_update_num_computed_tokens",
):
    _stand_in(f"input_batch:{_name}", f"inputs:{_name}", f"_{_name}_kernel")
_stand_in(
    "cp_utils:prepare_dcp_local_seq_lens",
    "tables:prepare_dcp_local_seq_lens",
    "_dcp_local_seq_lens_kernel",
    CONTEXT_PARALLELISM,
    ">=0.36",
)

# Any request may ask for these, so the engine cannot run without them.
_stand_in("structured_outputs:_apply_grammar_bitmask_kernel", "adjustments:apply_grammar_bitmask")
_stand_in("sample.penalties:bincount", "adjustments:bincount", "_bincount_kernel")
_stand_in("sample.penalties:apply_penalties", "adjustments:apply_penalties", "_penalties_kernel")
_stand_in("sample.logit_bias:apply_logit_bias", "adjustments:apply_logit_bias", "_bias_kernel")
_stand_in("sample.bad_words:apply_bad_words", "adjustments:apply_bad_words", "_bad_words_kernel")
_stand_in("sample.gumbel:apply_temperature", "draws:apply_temperature", "_temperature_kernel")
_stand_in("sample.min_p:apply_min_p", "draws:apply_min_p", "_min_p_kernel")
_stand_in(
    "sample.gumbel:gumbel_sample", "draws:gumbel_sample", "_gumbel_sample_kernel _gumbel_combine_kernel"
)
_stand_in(
    "vllm.v1.sample.ops.topk_topp_sampler:apply_top_k_top_p",
    "draws:apply_top_k_top_p",
    "apply_top_k_top_p_pytorch",
)
_stand_in(
    "sample.logprob:compute_token_logprobs", "logprobs:compute_token_logprobs", "_topk_log_softmax_kernel"
)
_stand_in("sample.logprob:_ranks_kernel", "logprobs:ranks")
_stand_in("sample.logprob:_fill_logprob_token_ids_kernel", "logprobs:fill_logprob_token_ids")
_stand_in(
    "sample.prompt_logprob:get_prompt_logprobs_token_ids",
    "logprobs:get_prompt_logprobs_token_ids",
    "_prompt_logprobs_token_ids_kernel",
)

for _name, _versions in (("prepare_positions", ">=0.35"), ("prepare_positions_from_counts", ">=0.34,<0.35")):
    _stand_in(
        "mm.rope:RopeState.prepare_positions",
        f"prompts:{_name}",
        "_prepare_rope_positions_kernel",
        features.IMAGES,
        _versions,
    )
_stand_in(
    "model_states.prompt_embeds:PromptEmbedsState",
    "prompts:PromptEmbeddings",
    "_apply_prompt_embeds_kernel",
    features.PROMPT_EMBEDDINGS,
)

_stand_in(
    "vllm.models.ergo.strict_thinking:apply_strict_thinking",
    "ergo:apply_strict_thinking",
    "_strict_thinking_kernel",
    features.STRICT_THINKING,
    ">=0.36",
)

_ANY, _DRAFTS = features.SPECULATION, "spec_decode"
_stand_in("input_batch:expand_idx_mapping", "inputs:expand_idx_mapping", "_expand_idx_mapping_kernel", _ANY)
_stand_in("sample.greedy_argmax:greedy_argmax", "draws:greedy_argmax", "_argmax_partial _argmax_finish", _ANY)
_stand_in(
    f"{_DRAFTS}.rejection_sampler:gather_draft_sampled",
    "draws:gather_draft_sampled",
    "_gather_draft_sampled_kernel",
    _ANY,
)
_stand_in(f"{_DRAFTS}.rejection_sampler:_flatten_sampled_kernel", "draws:flatten_sampled", feature=_ANY)
_stand_in(
    f"{_DRAFTS}.rejection_sampler_utils:rejection_sample",
    "draws:rejection_sample",
    "_compute_local_logits_stats_kernel _compute_cumulative_log_p_kernel _compute_local_residual_mass_kernel "
    "_rejection_kernel _resample_kernel _insert_resampled_kernel",
    _ANY,
)
for _name in ("scan", "finalize"):
    _stand_in(f"{_DRAFTS}.ngram.speculator:_ngram_{_name}_kernel", f"ngrams:{_name}", feature=features.NGRAMS)
_EAGLE = f"{_DRAFTS}.target_dependent_ar.speculator"
for _name in ("prepare_prefill_inputs", "update_draft_inputs"):
    _stand_in(f"{_EAGLE}:{_name}", f"drafters:{_name}", f"_{_name}_kernel", features.EAGLE)
_stand_in(f"{_EAGLE}:_prepare_decode_inputs_kernel", "drafters:prepare_decode_inputs", feature=features.EAGLE)
for _name, _kernels in (
    ("prepare_input_buffers", ""),
    ("prepare_input_hidden_states_and_embeddings", ""),
    ("pad_trailing_draft_slots", ""),
    ("cache_inputs", ""),
    ("update_draft_inputs", "_shift_input_ids_kernel _shift_input_embeds_kernel"),
):
    _stand_in(
        f"{_DRAFTS}.multi_module_mtp.speculator:{_name}",
        f"mtp_modules:{_name}",
        _kernels or f"_{_name}_kernel",
        features.MTP_MODULES,
        ">=0.35",
    )
_stand_in(
    f"{_DRAFTS}.standalone_ar.speculator:prepare_prefill_inputs",
    "drafters:prepare_draft_model_inputs",
    "_prepare_prefill_inputs_kernel",
    features.DRAFT_MODEL,
)
for _name, _versions in (("prepare_inputs", ">=0.35"), ("prepare_inputs_without_stride", ">=0.34,<0.35")):
    _stand_in(
        f"{_DRAFTS}.dflash.speculator:prepare_dflash_inputs",
        f"dflash:{_name}",
        "_prepare_dflash_inputs_kernel _pad_dflash_inputs",
        features.DFLASH,
        _versions,
    )


@pack.build(
    f"{_RUNNER}.{_DRAFTS}.ngram.speculator:HAS_TRITON",
    versions=OWN_RUNNER,
    requires=WITHOUT_TRITON,
    feature=features.NGRAMS,
    independent="It only says whether Triton is installed.",
    reason="The drafter refuses to start without Triton, even if its kernels are overridden.",
    remove_when=_REMOVE_WHEN,
)
def ngrams_without_triton(original: bool) -> bool:
    return True


@pack.add(
    "vllm.triton_utils.importing:TritonPlaceholder.next_power_of_2",
    versions=OWN_RUNNER,
    reason="Launchers size their tiles with it, also for a kernel that is overridden.",
    remove_when="vLLM's placeholder for Triton has it.",
)
def next_power_of_2(self: object, number: int) -> int:
    return 1 << (number - 1).bit_length()


@pack.wrap(
    f"{_RUNNER}.block_table:BlockTables.apply_staged_writes",
    versions=OWN_RUNNER,
    requires=WITHOUT_TRITON,
    reason="It copies each request's number of blocks to the device at every step, which only kernels read.",
    remove_when="vLLM copies them only when they have changed.",
)
def only_new_blocks(original: Callable[..., None], self: BlockTables) -> None:
    if any(table._staged_write_indices for table in self.block_tables):
        original(self)
