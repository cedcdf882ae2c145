"""Vision towers on the kernels."""

from __future__ import annotations

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from dlpatch.engines.shared import active
from dlpatch.engines.shared.layers.vision_heads import pad_angles, pad_heads
from dlpatch.kernels.contracts import Rotary, RotarySpec, VisionAttention, VisionAttentionSpec

_BLOCKS = ("Qwen2VisionAttention", "Qwen2_5_VisionAttention")


def is_vision_attention(layer: Any) -> bool:
    return type(layer).__name__ in _BLOCKS


def pad_vision_heads(model: torch.nn.Module, padded: int) -> None:
    blocks: list[Any] = [layer for layer in model.modules() if is_vision_attention(layer)]
    for block in blocks:
        size, weight = block.hidden_size_per_attention_head, getattr(block.qkv, "weight", None)
        # A quantised tower keeps its heads, and its attention says so if it has to fall back.
        if size < padded and weight is not None and weight.is_floating_point():
            for parameter, axis in ((weight, 0), (block.qkv.bias, 0), (block.proj.weight, 1)):
                parameter.data = pad_heads(parameter.data, axis, size, padded)
            block.hidden_size_per_attention_head = padded


def bind_vision_attention(block: Any, dtype: torch.dtype) -> None:
    heads, size = block.num_attention_heads_per_partition, block.hidden_size_per_attention_head
    turn = active.context().build(Rotary, RotarySpec(dtype=dtype, head_dim=size, rotary_dim=size))
    spec = VisionAttentionSpec(dtype=dtype, heads=heads, head_dim=size, scale=block.attn.scale)
    attend = active.context().build(VisionAttention, spec)

    def rotate(query_and_key: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        query, key = query_and_key
        return torch.stack(turn(query, key, pad_angles(cos, size), pad_angles(sin, size)))

    def attention(query: Tensor, key: Tensor, value: Tensor, cu_seqlens: Tensor, **unused: Any) -> Tensor:
        lengths = [stop - start for start, stop in pairwise(cu_seqlens.tolist())]
        return attend(query[0], key[0], value[0], lengths)[None]

    block.apply_rotary_emb.forward = rotate
    block.attn.forward = attention
