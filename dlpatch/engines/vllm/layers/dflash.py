"""Fills a DFlash drafter's cache with the keys and values of the target's hidden states."""

from __future__ import annotations

from typing import TYPE_CHECKING

from torch import Tensor

from dlpatch.engines.vllm.runner.batch import valid_slots
from dlpatch.kernels.batch import Batch

if TYPE_CHECKING:
    from vllm.model_executor.models.qwen3_dflash import DFlashQwen3Model

__all__ = ["store_context"]


def store_context(
    model: DFlashQwen3Model, states: Tensor, positions: Tensor, slots: Tensor | list[Tensor]
) -> None:
    states = model.hidden_norm(states)
    for index, block in enumerate(layer.self_attn for layer in model.layers):
        own = valid_slots(slots[index] if isinstance(slots, list) else slots)
        # A write needs only the slots.
        batch = Batch([len(own)], [len(own)], own.new_zeros(1, 1), own)
        query, key, value = block.qkv_proj(states)[0].split([block.q_size, block.kv_size, block.kv_size], -1)
        heads = (-1, block.num_kv_heads, block.head_dim)
        _, key = block.rotary_emb(positions, query, block.k_norm(key.view(heads)).flatten(1))
        value = value if block.v_scale is None else value * block.v_scale
        block.attn.dlpatch_write(key.view(heads), value.view(heads), *block.attn.kv_cache, batch)
