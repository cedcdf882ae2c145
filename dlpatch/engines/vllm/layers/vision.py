"""Vision towers on the kernels."""

from __future__ import annotations

from itertools import pairwise
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from vllm.model_executor.layers.attention.mm_encoder_attention import MMEncoderAttention
from vllm.model_executor.layers.rotary_embedding.common import ApplyRotaryEmb

from dlpatch.engines.shared.layers.arguments import Constructor, refuse_unknown
from dlpatch.engines.shared.layers.binder import Layer
from dlpatch.engines.shared.layers.vision_heads import pad_angles, pad_heads
from dlpatch.engines.shared.quantised.load import packing_of
from dlpatch.kernels.contracts import Rotary, RotarySpec, VisionAttention, VisionAttentionSpec

if TYPE_CHECKING:
    from vllm.model_executor.models.qwen2_5_vl import Qwen2_5_VisionAttention
    from vllm.model_executor.models.qwen2_vl import Qwen2VisionAttention

__all__ = ["CONSTRUCTORS", "bind_vision_attention", "is_vision_attention", "pad_vision_heads"]

# They are matched by name, because importing these models would slow down the start of every other.
_ATTENTION_CLASSES = ("Qwen2VisionAttention", "Qwen2_5_VisionAttention")
CONSTRUCTORS = (
    Constructor(MMEncoderAttention, "num_heads head_size scale prefix"),
    Constructor(ApplyRotaryEmb, "enforce_enable enable_fp32_compute"),
)


def is_vision_attention(module: Any) -> bool:
    return type(module).__name__ in _ATTENTION_CLASSES


def pad_vision_heads(model: torch.nn.Module, padded_size: int) -> None:
    """Pads each smaller head of the model's vision tower to `padded_size`, in the weights."""
    blocks: list[Qwen2VisionAttention | Qwen2_5_VisionAttention] = [
        module for module in model.modules() if is_vision_attention(module)
    ]
    for block in blocks:
        size, weight = block.hidden_size_per_attention_head, block.qkv.weight
        # A quantised tower keeps its heads. If its attention then runs the reference, that is recorded.
        if size < padded_size and not (packing_of(block.qkv) or packing_of(block.proj)):
            for parameter, axis in ((weight, 0), (block.qkv.bias, 0), (block.proj.weight, 1)):
                parameter.data = pad_heads(parameter.data, axis, size, padded_size)
            block.hidden_size_per_attention_head = padded_size


def bind_vision_attention(layer: Layer) -> None:
    block: Qwen2VisionAttention | Qwen2_5_VisionAttention = layer.module
    dtype = layer.dtype
    for constructor, part in zip(CONSTRUCTORS, (block.attn, block.apply_rotary_emb), strict=True):
        constructor.check(part, layer.name)
    heads, size = block.num_attention_heads_per_partition, block.hidden_size_per_attention_head
    rotary = layer.context.build(Rotary, RotarySpec(dtype=dtype, head_dim=size, rotary_dim=size))
    spec = VisionAttentionSpec(dtype=dtype, heads=heads, head_dim=size, scale=block.attn.scale)
    attend = layer.context.build(VisionAttention, spec)

    def rotate(query_and_key: Tensor, cos: Tensor, sin: Tensor, **others: Any) -> Tensor:
        refuse_unknown(layer.name, others)
        query, key = query_and_key
        return torch.stack(rotary(query, key, pad_angles(cos, size), pad_angles(sin, size)))

    def attention(query: Tensor, key: Tensor, value: Tensor, cu_seqlens: Tensor, **others: Any) -> Tensor:
        # These two repeat what `cu_seqlens` says.
        refuse_unknown(layer.name, others, ("max_seqlen", "sequence_lengths"))
        lengths = [stop - start for start, stop in pairwise(cu_seqlens.tolist())]
        return attend(query[0], key[0], value[0], lengths)[None]

    block.apply_rotary_emb.forward = rotate
    block.attn.forward = attention
