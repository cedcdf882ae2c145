"""The parts of Llama 4's attention that lmdeploy's model lacks."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from dlpatch.engines.lmdeploy.layers.elementwise import RmsNorm
from dlpatch.engines.shared.context import Context

if TYPE_CHECKING:
    from lmdeploy.pytorch.models.llama4 import Llama4TextAttention, Llama4TextDecoderLayer, Llama4TextModel

__all__ = ["complete_attention"]


class _NormWithoutWeight(nn.Module):
    def __init__(self, context: Context, ones: Tensor, eps: float) -> None:
        super().__init__()
        self.impl, self.ones = RmsNorm(context, len(ones), eps), ones

    def forward(self, x: Tensor) -> object:
        return self.impl.forward(x, self.ones)


def complete_attention(context: Context, model: Llama4TextModel, config: Any) -> None:
    """Changes each attention layer of a `Llama4TextModel` that has not been loaded yet."""
    step: dict[str, Tensor] = {}

    def note_scales(rotary: Any, inputs: tuple[Tensor, Tensor]) -> None:
        floors = ((inputs[1].flatten() + 1) / config.floor_scale).floor()
        step["scales"] = (floors.log1p() * config.attn_scale + 1)[:, None, None]

    def scale_query(attend: Any, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        return (inputs[0] * step["scales"]).to(inputs[0].dtype), *inputs[1:]

    model.rotary_emb.register_forward_pre_hook(note_scales)
    layer: Llama4TextDecoderLayer
    for layer, uses_rope in zip(model.layers, config.no_rope_layers, strict=False):
        attention: Llama4TextAttention = layer.self_attn
        attention.use_rope = uses_rope
        if hasattr(attention, "qk_norm"):
            del attention.qk_norm
        if uses_rope and config.use_qk_norm:
            ones = torch.ones_like(model.norm.weight[: attention.head_dim])
            attention.qk_norm = _NormWithoutWeight(context, ones, config.rms_norm_eps)
        if not uses_rope and config.attn_temperature_tuning:
            attention.attn_fwd.register_forward_pre_hook(scale_query)
