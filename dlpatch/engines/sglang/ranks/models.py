"""Refuses a model that SGLang builds without regard for the way in which its ranks are laid out."""

from __future__ import annotations

import torch
from sglang.srt.layers.linear import QKVParallelLinear
from sglang.srt.runtime_context import get_exec, get_parallel

from dlpatch.engines.sglang.support import SUPPORT

__all__ = ["check_model"]

_OVERLAPPED = {"DeepseekV2DecoderLayer", "Qwen3MoeDecoderLayer"}


def check_model(model: torch.nn.Module, *, is_draft: bool) -> None:
    """Raises `UnsupportedError` for a loaded model whose ranks would mix up their tokens or experts."""
    splits = get_parallel().attn_tp_size
    for name, module in model.named_modules():
        if isinstance(module, QKVParallelLinear) and module.num_heads * splits < module.total_num_heads:
            SUPPORT.refuse(
                f"data-parallel attention in {type(model).__name__}",
                f"SGLang splits the heads of {name} among all ranks. Use `--dp-size` for whole replicas.",
            )
    kinds = {type(module).__name__ for module in model.modules()}
    if get_exec().overlap.enable_two_batch_overlap and (not kinds & _OVERLAPPED or "Indexer" in kinds):
        SUPPORT.refuse(
            f"two-batch overlap in {type(model).__name__}",
            "The adapter cuts only the steps of Qwen3-MoE, and of DeepSeek without sparse attention.",
        )
    if get_parallel().enable_layernorm_sp and type(model).__name__ != "Qwen3ForCausalLM":
        SUPPORT.refuse(
            f"`--enable-layernorm-sp` in {type(model).__name__}",
            "The adapter's layers for this model need all of a step's tokens. Leave it out.",
        )
    if get_exec().moe.enable_eplb and not is_draft:
        from dlpatch.engines.sglang.ranks.balancing import check_movable

        check_movable(model)
