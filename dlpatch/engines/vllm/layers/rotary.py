"""Rotary embeddings on the kernels. vLLM's own table of angles is used, whatever its scaling."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from vllm.forward_context import get_forward_context, is_forward_context_available
from vllm.model_executor.layers.rotary_embedding.base import RotaryEmbedding
from vllm.model_executor.layers.rotary_embedding.deepseek_scaling_rope import DeepseekScalingRotaryEmbedding
from vllm.model_executor.layers.rotary_embedding.mrope import MRotaryEmbedding

from dlpatch.engines.shared import active
from dlpatch.kernels import fallbacks
from dlpatch.kernels.contracts import MultimodalRotary, MultimodalRotarySpec, Rotary, RotarySpec


def bind_rotary(layer: Any, dtype: torch.dtype) -> None:
    # Subclasses that change only the table inherit the method.
    method = type(layer).forward_native
    shape = {"head_dim": layer.head_size, "rotary_dim": layer.rotary_dim}
    spec = RotarySpec(dtype=dtype, interleaved=not layer.is_neox_style, **shape)
    turn: Rotary | MultimodalRotary
    if method in (RotaryEmbedding.forward_native, DeepseekScalingRotaryEmbedding.forward_native):
        turn, axes = active.context().build(Rotary, spec), 1
    elif method is MRotaryEmbedding.forward_native and layer.mrope_section and not layer.mrope_interleaved:
        multimodal = MultimodalRotarySpec(sections=tuple(layer.mrope_section), **vars(spec))
        turn, axes = active.context().build(MultimodalRotary, multimodal), 2
    else:
        fallbacks.record(Rotary.name, f"{type(layer).__name__} has no contract, and runs vLLM's plain torch")
        return

    def forward(positions: Tensor, query: Tensor, key: Tensor | None = None, *more: Any) -> Any:
        if key is None or more or positions.ndim != axes:
            return layer.forward_native(positions, query, key, *more)
        by_head = (positions.shape[-1], -1, spec.head_dim)
        turned_query, turned_key = turn(query.view(by_head), key.view(by_head), *_angles(layer, positions))
        return turned_query.reshape(query.shape), turned_key.reshape(key.shape)

    layer.forward = forward


def _angles(layer: Any, positions: Tensor) -> tuple[Tensor, ...]:
    """cos and sin. The layers of a model share one embedding, so they are looked up once a step."""
    memo = get_forward_context().attn_metadata.memo if is_forward_context_available() else {}
    seen, angles = memo.get(layer, (None, ()))
    if seen is not positions:
        angles = torch.nn.functional.embedding(positions, layer.cos_sin_cache).chunk(2, -1)
        memo[layer] = positions, angles
    return tuple(angles)
