"""Refuses those kinds of vLLM's speculation, LoRA, balancing and weight transfer that cannot run here."""

from __future__ import annotations

from typing import TYPE_CHECKING

from dlpatch.engines.shared.models import is_prefix_model
from dlpatch.engines.shared.releases import is_installed
from dlpatch.engines.vllm import compat, pack
from dlpatch.engines.vllm.rope_lengths import length_rule
from dlpatch.engines.vllm.support import OTHER_UPDATES, SUPPORT
from dlpatch.env import logger

if TYPE_CHECKING:
    from vllm.config import ParallelConfig, VllmConfig

__all__ = ["check_balancing", "check_lora", "check_speculation", "check_weight_transfer", "fit_balancing"]

# The drafters whose kernels have stand-ins, by the name of their class.
_DRAFTERS = {
    "NgramGPUSpeculator": pack.NGRAMS,
    "MTPSpeculator": pack.EAGLE,
    "MultiModuleMTPSpeculator": pack.MTP_MODULES,
    "EagleSpeculator": pack.EAGLE,
    "Gemma4Speculator": pack.EAGLE,
    "StandaloneARSpeculator": pack.DRAFT_MODEL,
    "DFlashSpeculator": pack.DFLASH,
}
_CUDA_TRANSFERS = (
    "nccl",
    "ipc",
    "sparse_nccl",
    "sparse_disk",
    "sharded_rdt",
    "nccl_m2n",
    "modelexpress",
    "connex",
)
_LEAVE_OUT = "Leave out `speculative_config`."


def check_speculation(config: VllmConfig) -> None:
    speculation, model = config.speculative_config, config.model_config
    drafter = str(speculation.speculator_config.speculator_class).rpartition(".")[2]
    if drafter not in _DRAFTERS:
        SUPPORT.require(
            "other_drafters", f"This is {drafter}, for the method {speculation.method}. {_LEAVE_OUT}"
        )
    if _DRAFTERS[drafter] is pack.MTP_MODULES and is_installed("vllm", "<0.35"):
        SUPPORT.refuse("MTP with several modules before vLLM 0.35", "Set `num_speculative_tokens` to 1.")
    if drafter == "Gemma4Speculator" and not compat.has_cache_groups():
        SUPPORT.refuse("Gemma 4's assistant before vLLM 0.35", _LEAVE_OUT)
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
    other_layers = "name the other layers that your adapters change in `lora_target_modules`."
    if model.is_moe and "experts" in (lora.target_modules or ["experts"]):
        if config.parallel_config.data_parallel_size > 1:
            SUPPORT.refuse("LoRA in experts with data parallelism", f"Use one replica, or {other_layers}")
        if lora.fully_sharded_loras:
            SUPPORT.refuse(
                "fully sharded LoRA in experts", f"Leave out `fully_sharded_loras`, or {other_layers}"
            )
    if (
        model.use_mla
        and "kv_b_proj" in (lora.target_modules or ["kv_b_proj"])
        and is_installed("vllm", "<0.35")
    ):
        SUPPORT.refuse("LoRA in kv_b_proj before vLLM 0.35", f"Upgrade vLLM, or {other_layers}")


def fit_balancing(parallel: ParallelConfig) -> None:
    eplb = parallel.eplb_config
    if eplb.communicator not in (None, "torch_gloo"):
        SUPPORT.refuse(f"moving experts by {eplb.communicator}", "Leave `communicator` out of `eplb_config`.")
    if eplb.use_async:
        logger.info("Experts move between two steps. A thread that moved them would break graph capture.")
    eplb.communicator, eplb.use_async = "torch_gloo", False


def check_balancing(config: VllmConfig) -> None:
    leave_out = "Leave out `enable_eplb`."
    if is_installed("vllm", "<0.36"):
        SUPPORT.refuse("expert load balancing before vLLM 0.36", leave_out)
    pack.EXPERT_BALANCING.require()
    if config.lora_config or config.parallel_config.enable_dbo:
        SUPPORT.refuse("expert load balancing with LoRA or dual-batch overlap", leave_out)


def check_weight_transfer(config: VllmConfig) -> None:
    transfer = config.weight_transfer_config
    if transfer and (transfer.backend in _CUDA_TRANSFERS or not compat.has_own_runner()):
        SUPPORT.require("cuda_weight_transfer", f"This is {transfer.backend}. {OTHER_UPDATES}")
