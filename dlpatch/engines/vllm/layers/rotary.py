"""Rotary embeddings on the kernels. They use vLLM's own table of angles, whatever its scaling."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from vllm.forward_context import get_forward_context, is_forward_context_available
from vllm.model_executor.layers.rotary_embedding.base import RotaryEmbedding
from vllm.model_executor.layers.rotary_embedding.deepseek_scaling_rope import DeepseekScalingRotaryEmbedding
from vllm.model_executor.layers.rotary_embedding.mrope import MRotaryEmbedding

from dlpatch.engines.shared.layers.binder import Layer, PlainTorch
from dlpatch.engines.shared.layers.elementwise import rotate, step_angles
from dlpatch.kernels import fallbacks
from dlpatch.kernels.contracts import MultimodalRotary, MultimodalRotarySpec, Rotary, RotarySpec

__all__ = ["bind_rotary"]


def bind_rotary(layer: Layer) -> PlainTorch | None:
    module, name = layer.module, type(layer.module).__name__
    # A subclass that changes only the table of angles inherits this method.
    method = type(module).forward_native
    shape = {"head_dim": module.head_size, "rotary_dim": module.rotary_dim}
    spec = RotarySpec(dtype=layer.dtype, interleaved=not module.is_neox_style, **shape)
    kernel: Rotary | MultimodalRotary
    if method in (RotaryEmbedding.forward_native, DeepseekScalingRotaryEmbedding.forward_native):
        kernel, positions_ndim = layer.context.build(Rotary, spec), 1
    elif method is MRotaryEmbedding.forward_native and module.mrope_section and not module.mrope_interleaved:
        multimodal = MultimodalRotarySpec(sections=tuple(module.mrope_section), **vars(spec))
        kernel, positions_ndim = layer.context.build(MultimodalRotary, multimodal), 2
    else:
        return PlainTorch(Rotary.name, f"{name} rotates in a way that no op covers")

    def forward(positions: Tensor, query: Tensor, key: Tensor | None = None, *offsets: Any) -> Any:
        if key is None or offsets or positions.ndim != positions_ndim:
            fallbacks.record_engine_code(kernel.name, f"{name} got arguments that the op does not take")
            return module.forward_native(positions, query, key, *offsets)
        memo = get_forward_context().attn_metadata.memo if is_forward_context_available() else {}
        return rotate(kernel, query, key, *step_angles(module, positions, memo))

    module.forward = forward
    return None
