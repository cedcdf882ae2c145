"""SGLang's rotary embeddings on the kernels.

The angles of LongRoPE and of dynamic NTK scaling depend on the length of the sequence. As in transformers, a
prompt's tokens are scaled for the whole prompt, and each later token for its own position. `fixes/rotary.py`
has the scheduler's part in that.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from sglang.srt.layers.rotary_embedding.base import RotaryEmbedding
from sglang.srt.layers.rotary_embedding.mrope import Ernie4_5_VLRotaryEmbedding, MRotaryEmbedding
from sglang.srt.layers.rotary_embedding.rope_variant import (
    DeepseekScalingRotaryEmbedding,
    DynamicNTKScalingRotaryEmbedding,
    Phi3LongRoPEScaledRotaryEmbedding,
)
from sglang.srt.model_executor.forward_context import get_attn_backend
from torch import Tensor
from torch.nn import functional

from dlpatch.engines.shared.layers.arguments import refuse_unknown
from dlpatch.engines.shared.layers.binder import Layer, PlainTorch
from dlpatch.engines.shared.layers.elementwise import Rotation, rotate, step_angles
from dlpatch.kernels import contracts
from dlpatch.kernels.transfer import upload

__all__ = ["LengthScaling", "bind_rotary", "length_scaling"]

# A subclass fits the op if it only computes other angles. The multimodal ones choose an axis for each pair.
_ORDINARY = (RotaryEmbedding, DeepseekScalingRotaryEmbedding, MRotaryEmbedding, Ernie4_5_VLRotaryEmbedding)


class LengthScaling(NamedTuple):
    """How the angles of a model depend on the length of a sequence."""

    #: Up to this length they do not.
    trained_length: int
    #: LongRoPE has one other set of angles, which then holds for the whole sequence.
    is_long_rope: bool


def length_scaling(model: torch.nn.Module) -> LengthScaling | None:
    for module in model.modules():
        if isinstance(module, Phi3LongRoPEScaledRotaryEmbedding):
            return LengthScaling(module.original_max_position_embeddings, is_long_rope=True)
        if isinstance(module, DynamicNTKScalingRotaryEmbedding):
            return LengthScaling(module.max_position_embeddings, is_long_rope=False)
    return None


def bind_rotary(layer: Layer) -> PlainTorch | None:
    module = layer.module
    if type(module) is Phi3LongRoPEScaledRotaryEmbedding:
        angles_of = _once_a_step(module, _long_rope_angles)
    elif type(module) is DynamicNTKScalingRotaryEmbedding:
        angles_of = _once_a_step(module, _dynamic_angles)
    elif any(getattr(type(module), "forward_native", None) is known.forward_native for known in _ORDINARY):
        angles_of = _from_table(module)
    else:
        return PlainTorch(contracts.Rotary.name, f"{type(module).__name__} has a rotation of its own")
    spec = contracts.RotarySpec(
        dtype=layer.dtype,
        head_dim=module.head_size,
        rotary_dim=module.rotary_dim,
        interleaved=not getattr(module, "is_neox_style", True),
    )
    kernel, by_axes = Rotation(layer.context, contracts.Rotary, spec), _from_axes(module)
    # MiniCPM3 copies the result to where the key was. torch refuses that for one row that is already there.
    keeps_key = type(layer.parent).__name__ == "MiniCPM3AttentionMLA"

    def forward(
        positions: Tensor, query: Tensor, key: Tensor, offsets: Tensor | None = None, **unknown: Any
    ) -> Any:
        if unknown:
            refuse_unknown(layer.name, unknown)
        if offsets is not None:
            positions = positions + offsets
        if keeps_key:
            key = key.clone()
        if by_axes and positions.dim() == 2:
            return rotate(kernel, query, key, *by_axes(positions, get_attn_backend()))
        return rotate(kernel, query, key, *angles_of(positions.flatten(), get_attn_backend()))

    module.forward = forward
    return None


#: Takes the positions and the attention backend, and returns cos and sin.
_Angles = Callable[[Tensor, Any], Sequence[Tensor]]


def _from_table(module: Any) -> _Angles:
    return lambda positions, backend: step_angles(module, positions, backend.batch.memo)


def _from_axes(module: Any) -> _Angles | None:
    """Serves positions of the shape [axes, tokens], if the embedding takes them.

    The axes are merged once a step, so each layer runs the ordinary op whatever the order of the sections.
    """
    if not (isinstance(module, MRotaryEmbedding) and module.mrope_section):
        return None
    axes = module.axis_map
    if isinstance(module, Ernie4_5_VLRotaryEmbedding):
        # Height and width alternate, and time comes last.
        height, _, time = module.mrope_section
        axes = torch.tensor([1, 2] * height + [0] * time, device=module.cos_sin_cache.device)
    # The table has all cosines, and then all sines.
    by_column = axes.repeat(2)

    def look_up(module: MRotaryEmbedding, positions: Tensor, backend: Any) -> Sequence[Tensor]:
        rows = positions.index_select(0, by_column).T.long()
        return torch.gather(module.cos_sin_cache, 0, rows).chunk(2, -1)

    return _once_a_step(module, look_up)


def _once_a_step(module: Any, compute: Callable[[Any, Tensor, Any], Sequence[Tensor]]) -> _Angles:
    def angles_of(positions: Tensor, backend: Any) -> Sequence[Tensor]:
        computed_for, angles = backend.batch.memo.get(module, (None, ()))
        if computed_for is not positions:
            angles = compute(module, positions, backend)
            backend.batch.memo[module] = positions, angles
        return tuple(angles)

    return angles_of


def _lengths(positions: Tensor, least: Sequence[int], backend: Any) -> Tensor:
    """Returns the length that each token is scaled for. A prefill has a `least` one for each sequence."""
    if not least:
        return positions + 1
    by_token = torch.tensor(least).repeat_interleave(torch.tensor(backend.batch.query_lens))
    return torch.maximum(positions + 1, upload(by_token, positions.device, positions.dtype))


def _long_rope_angles(
    module: Phi3LongRoPEScaledRotaryEmbedding, positions: Tensor, backend: Any
) -> Sequence[Tensor]:
    trained = module.original_max_position_embeddings
    is_long = _lengths(positions, backend.total_lens, backend) > trained
    # The long angles follow the short ones in this table.
    return functional.embedding(positions + is_long * trained, module.long_short_cos_sin_cache).chunk(2, -1)


def _dynamic_angles(
    module: DynamicNTKScalingRotaryEmbedding, positions: Tensor, backend: Any
) -> Sequence[Tensor]:
    size, factor = module.rotary_dim, module.scaling_factor
    lengths = _lengths(positions, backend.prompt_lens, backend).float()[:, None]
    excess = (lengths / module.max_position_embeddings - 1).clamp(min=0)
    base = module.base * (factor * excess + 1) ** (size / (size - 2))
    exponents = torch.arange(0, size, 2, dtype=torch.float32, device=positions.device) / size
    angles = positions[:, None] * (1 / base**exponents)
    return angles.cos(), angles.sin()
