"""Decides how much memory the KV cache gets."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from dlpatch.engines.shared.context import Context
from dlpatch.engines.vllm import compat
from dlpatch.engines.vllm.worker.ranks import local_ranks

if TYPE_CHECKING:
    from vllm.config import VllmConfig

__all__ = ["cache_bytes"]

# This many float32 copies of the widest activation, or of the logits, may be alive at once.
_LIVE_COPIES = 4


def cache_bytes(config: VllmConfig, model: torch.nn.Module, context: Context) -> int:
    """Returns the user's size, or else the vendor's default, or else what `gpu_memory_utilization` leaves."""
    cache, device = config.cache_config, context.device
    if cache.kv_cache_memory_bytes:
        return int(cache.kv_cache_memory_bytes)
    share = compat.RESOLVED_MEMORY_SHARE.read(cache, cache.gpu_memory_utilization)
    default = device.default_cache_bytes()
    if default is not None and cache.gpu_memory_utilization == type(cache)().gpu_memory_utilization:
        return default
    device.empty_cache()
    free, total = device.memory()
    if device.is_host:
        # Other programs' memory does not count against the share, and the ranks divide the host's memory.
        ranks = local_ranks(config.parallel_config)
        weights = sum(parameter.nbytes for parameter in model.parameters())
        allowed = min(free / ranks, total * share / ranks - weights)
    else:
        allowed = total * share - (total - free)
    return max(0, int(allowed - _step_bytes(config, model)))


def _step_bytes(config: VllmConfig, model: torch.nn.Module) -> int:
    """Estimates a step's memory from the model's shapes. Measuring would cost a prefill at each start."""
    text, scheduler = config.model_config.hf_text_config, config.scheduler_config
    widest = max(getattr(layer, "output_size_per_partition", 0) for layer in model.modules())
    expert_width = getattr(text, "moe_intermediate_size", None) or getattr(text, "intermediate_size", 0)
    routed = (getattr(text, "num_experts_per_tok", None) or 0) * max(2 * expert_width, text.hidden_size)
    activations = scheduler.max_num_batched_tokens * max(widest, routed)
    logits = scheduler.max_num_seqs * config.model_config.get_vocab_size()
    return int(max(activations, logits) * torch.float32.itemsize * _LIVE_COPIES)
