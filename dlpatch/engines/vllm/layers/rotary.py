"""Rotary embeddings on the kernels. They use vLLM's own table of angles, whatever its scaling."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from vllm.forward_context import get_forward_context, is_forward_context_available
from vllm.model_executor.layers.rotary_embedding.base import RotaryEmbedding, RotaryEmbeddingBase
from vllm.model_executor.layers.rotary_embedding.deepseek_scaling_rope import DeepseekScalingRotaryEmbedding
from vllm.model_executor.layers.rotary_embedding.dynamic_ntk_scaling_rope import (
    DynamicNTKScalingRotaryEmbedding,
)
from vllm.model_executor.layers.rotary_embedding.mrope import MRotaryEmbedding
from vllm.model_executor.layers.rotary_embedding.phi3_long_rope_scaled_rope import (
    Phi3LongRoPEScaledRotaryEmbedding,
)

from dlpatch.engines.shared.layers.arguments import Constructor, refuse_unknown
from dlpatch.engines.shared.layers.axes import InterleavedAxes
from dlpatch.engines.shared.layers.binder import Layer, PlainTorch
from dlpatch.engines.shared.layers.elementwise import Rotation, rotate, step_angles
from dlpatch.engines.vllm.rope_lengths import LENGTHS
from dlpatch.kernels import fallbacks
from dlpatch.kernels.contracts import MultimodalRotary, MultimodalRotarySpec, Rotary, RotarySpec

__all__ = ["CLASSES", "CONSTRUCTORS", "bind_rotary", "dynamic_frequencies", "sequence_lengths"]

CLASSES = (RotaryEmbeddingBase, Phi3LongRoPEScaledRotaryEmbedding)
_SHARED = "head_size rotary_dim max_position_embeddings base is_neox_style dtype"
# These only change the table.
_YARN = "scaling_factor extrapolation_factor attn_factor beta_fast beta_slow mscale mscale_all_dim"
CONSTRUCTORS = (
    Constructor(RotaryEmbeddingBase, f"{_SHARED} init_cache"),
    Constructor(RotaryEmbedding, f"{_SHARED} init_cache"),
    Constructor(DeepseekScalingRotaryEmbedding, f"{_SHARED} {_YARN} init_cache"),
    Constructor(DynamicNTKScalingRotaryEmbedding, f"{_SHARED} scaling_factor max_trained_positions"),
    Constructor(
        MRotaryEmbedding,
        f"{_SHARED} {_YARN} attention_factor truncate positions_factor mrope_section mrope_interleaved",
    ),
    Constructor(
        Phi3LongRoPEScaledRotaryEmbedding,
        f"{_SHARED} original_max_position_embeddings short_factor long_factor short_mscale long_mscale",
    ),
)

#: Takes the positions and the step's memo, and returns cos and sin.
_Angles = Callable[[Tensor, dict[Any, Any]], tuple[Tensor, ...]]


def bind_rotary(layer: Layer) -> PlainTorch | None:
    module: RotaryEmbeddingBase = layer.module
    name = type(module).__name__
    is_longrope = type(module) is Phi3LongRoPEScaledRotaryEmbedding
    # A subclass that changes only the table of angles inherits this method.
    method = getattr(type(module), "forward_native", None)
    is_multimodal = method is MRotaryEmbedding.forward_native
    angles: _Angles = partial(step_angles, module)
    if is_longrope:
        angles = _once_a_step(module, partial(_longrope_angles, module))
    elif type(module) is DynamicNTKScalingRotaryEmbedding:
        angles = _once_a_step(module, _dynamic_angles(module))
    elif not is_multimodal and method not in (
        RotaryEmbedding.forward_native,
        DeepseekScalingRotaryEmbedding.forward_native,
    ):
        return PlainTorch(Rotary.name, f"{name} rotates in a way that no op covers")

    shape = {"head_dim": module.head_size, "rotary_dim": module.rotary_dim}
    spec = RotarySpec(dtype=layer.dtype, interleaved=not (is_longrope or module.is_neox_style), **shape)
    positions_ndim = 2 if is_multimodal and module.mrope_section else 1
    if positions_ndim == 2 and not module.mrope_interleaved:
        multimodal = MultimodalRotarySpec(sections=tuple(module.mrope_section), **vars(spec))
        kernel = Rotation(layer.context, MultimodalRotary, multimodal)
    else:
        kernel = Rotation(layer.context, Rotary, spec)
        if positions_ndim == 2:
            axes = InterleavedAxes(module.mrope_section, module.cos_sin_cache.device)
            angles = _once_a_step(module, lambda positions: axes.angles(module.cos_sin_cache, positions))
    own_forward = partial(type(module).forward, module) if is_longrope else module.forward_native

    def forward(
        positions: Tensor, query: Tensor, key: Tensor | None = None, offsets: Any = None, **others: Any
    ) -> Any:
        refuse_unknown(layer.name, others | {"offsets": offsets})
        if key is None or positions.ndim != positions_ndim or query.dtype != layer.dtype:
            fallbacks.record_engine_code(kernel.name, f"{name} got arguments that the op does not take")
            return own_forward(positions, query, key)
        return rotate(kernel, query, key, *angles(positions, _memo()))

    module.forward = forward
    return None


def sequence_lengths(positions: Tensor) -> Tensor:
    """Returns the length that decides the angles of each token of this step. See `rope_lengths`."""
    lengths: Tensor | None = _memo().get(LENGTHS)
    return positions + 1 if lengths is None else lengths


def dynamic_frequencies(plain: Tensor, lengths: Tensor, trained_length: int, factor: float) -> Tensor:
    """Returns each token's frequencies under dynamic NTK scaling, [tokens, pairs]."""
    growth = 1 + factor * (lengths.float() / trained_length - 1).clamp_min(0)
    return plain / growth[..., None] ** torch.linspace(0, 1, len(plain), device=plain.device)


def _memo() -> dict[Any, Any]:
    return get_forward_context().attn_metadata.memo if is_forward_context_available() else {}


def _once_a_step(module: Any, compute: Callable[[Tensor], tuple[Tensor, ...]]) -> _Angles:
    def angles(positions: Tensor, memo: dict[Any, Any]) -> Any:
        if memo.get(module, (None,))[0] is not positions:
            memo[module] = positions, compute(positions)
        return memo[module][1]

    return angles


def _longrope_angles(module: Phi3LongRoPEScaledRotaryEmbedding, positions: Tensor) -> tuple[Tensor, ...]:
    # The table holds the rows for short sequences, and then those for long ones.
    short_rows = module.original_max_position_embeddings
    rows = positions + short_rows * (sequence_lengths(positions) > short_rows)
    return functional.embedding(rows, module.long_short_cos_sin_cache).chunk(2, -1)


def _dynamic_angles(module: DynamicNTKScalingRotaryEmbedding) -> Callable[[Tensor], tuple[Tensor, ...]]:
    # vLLM's table is made for one length, and is shorter than the context that vLLM allows.
    plain = module._compute_inv_freq(module.base).to(module.cos_sin_cache.device)

    def compute(positions: Tensor) -> tuple[Tensor, ...]:
        lengths, trained = sequence_lengths(positions), module.max_trained_positions
        angles = positions[:, None] * dynamic_frequencies(plain, lengths, trained, module.scaling_factor)
        return angles.cos(), angles.sin()

    return compute
