"""Refuses those kinds of speculation and of LoRA that vLLM's own runner has, but that cannot run here."""

from __future__ import annotations

from typing import TYPE_CHECKING

from dlpatch.engines.shared.models import is_prefix_model
from dlpatch.engines.vllm import pack
from dlpatch.engines.vllm.rope_lengths import length_rule
from dlpatch.engines.vllm.support import SUPPORT

if TYPE_CHECKING:
    from vllm.config import VllmConfig

__all__ = ["check_lora", "check_speculation"]

# The drafters whose kernels have stand-ins, by the name of their class.
_DRAFTERS = {
    "NgramGPUSpeculator": pack.NGRAMS,
    "MTPSpeculator": pack.EAGLE,
    "EagleSpeculator": pack.EAGLE,
    "StandaloneARSpeculator": pack.DRAFT_MODEL,
    "DFlashSpeculator": pack.DFLASH,
}
_LEAVE_OUT = "Leave out `speculative_config`."


def check_speculation(config: VllmConfig) -> None:
    speculation, model = config.speculative_config, config.model_config
    drafter = str(speculation.speculator_config.speculator_class).rpartition(".")[2]
    if drafter not in _DRAFTERS:
        SUPPORT.require(
            "other_drafters", f"This is {drafter}, for the method {speculation.method}. {_LEAVE_OUT}"
        )
    _DRAFTERS[drafter].require()
    if drafter == "DFlashSpeculator" and speculation.draft_model_config.hf_config.model_type == "laguna":
        SUPPORT.require("other_drafters", f"This is Laguna's DFlash. {_LEAVE_OUT}")
    if speculation.enable_adaptive_verification:
        SUPPORT.refuse("adaptive verification of drafts", "Leave out `enable_adaptive_verification`.")
    rule = length_rule(model.hf_text_config)
    if rule and rule.switches:
        SUPPORT.refuse("speculative decoding with LongRoPE", _LEAVE_OUT)
    if is_prefix_model(model.hf_text_config):
        SUPPORT.refuse("speculative decoding with a prefix language model", _LEAVE_OUT)


def check_lora(config: VllmConfig) -> None:
    model, lora = config.model_config, config.lora_config
    if lora.enable_tower_connector_lora:
        SUPPORT.refuse("LoRA in a vision tower", "Leave out `enable_tower_connector_lora`.")
    # Experts run as one op, and latent attention folds this projection into its query and its output.
    beyond_the_op = {"experts"} if model.is_moe else set()
    if model.use_mla:
        beyond_the_op.add("kv_b_proj")
    if found := beyond_the_op.intersection(lora.target_modules or beyond_the_op):
        SUPPORT.refuse(
            f"LoRA in {' and '.join(sorted(found))}",
            "Name the other layers that your adapters change in `lora_target_modules`.",
        )
