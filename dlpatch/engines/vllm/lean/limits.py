"""What the frozen runner lacks. `support.py` lists these features as working from 0.34 on."""

from __future__ import annotations

from typing import TYPE_CHECKING

from dlpatch.engines.vllm.support import SUPPORT
from dlpatch.errors import UnsupportedError

if TYPE_CHECKING:
    from vllm.config import VllmConfig

__all__ = ["check_config", "fit_config", "refusal"]

_UPGRADE = "Upgrade to vLLM 0.34 or later."


def refusal(key: str, first: str = "0.34") -> str:
    return (
        f"dlpatch does not support this feature of vLLM before {first}: {SUPPORT.title(key)}. "
        f"Upgrade to vLLM {first} or later."
    )


def check_config(config: VllmConfig) -> None:
    """Raises `UnsupportedError` if the configuration asks for something that only vLLM's own runner has."""
    model, parallel, speculation = config.model_config, config.parallel_config, config.speculative_config
    draft = speculation and speculation.draft_model_config
    is_asked_for = {
        "lora": config.lora_config,
        "pooling": model.runner_type != "generate",
        "pipeline_parallel": parallel.pipeline_parallel_size > 1,
        "profiler": config.profiler_config.profiler,
        "prompt_embeds": model.enable_prompt_embeds,
        "logits_processors": model.logits_processors,
        "other_encoders": model.is_multimodal_model
        and model.hf_config.model_type not in ("qwen2_vl", "qwen2_5_vl")
        and not model.multimodal_config.language_model_only,
        "other_speculation": speculation and (not draft or draft.architectures != ["DeepSeekMTPModel"]),
    }
    for key in filter(is_asked_for.get, is_asked_for):
        raise UnsupportedError(refusal(key))
    if speculation and draft.hf_config.num_nextn_predict_layers != 1:
        SUPPORT.refuse("speculative decoding with several MTP layers", "Leave out `speculative_config`.")
    if speculation and parallel.data_parallel_size > 1:
        SUPPORT.refuse("speculative decoding with data parallelism", _UPGRADE)
    if model.is_moe and min(parallel.data_parallel_size, parallel.tensor_parallel_size) > 1:
        SUPPORT.refuse("data and tensor parallelism together for a mixture of experts", _UPGRADE)


def fit_config(config: VllmConfig) -> None:
    # The runner has a step's tokens on the host when it returns, so there is nothing to overlap.
    config.scheduler_config.async_scheduling = False
