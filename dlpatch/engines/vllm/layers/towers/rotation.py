"""The rotation of a tower's queries and keys on the kernels. The tower computes the angles."""

from __future__ import annotations

from functools import cache
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from vllm.model_executor.layers.rotary_embedding.base import RotaryEmbeddingBase

from dlpatch.engines.shared.layers.arguments import refuse_unknown
from dlpatch.engines.shared.layers.binder import Layer
from dlpatch.engines.shared.layers.elementwise import Rotation
from dlpatch.kernels import fallbacks
from dlpatch.kernels.contracts import Rotary, RotarySpec

if TYPE_CHECKING:
    from vllm.model_executor.layers.rotary_embedding.common import ApplyRotaryEmb

__all__ = ["bind_rotation"]


def bind_rotation(layer: Layer) -> None:
    module: ApplyRotaryEmb = layer.module
    if isinstance(layer.parent, RotaryEmbeddingBase):
        # The embedding's own row has accounted for it.
        return

    @cache
    def rotation(dtype: torch.dtype, size: int) -> Rotation:
        spec = RotarySpec(dtype=dtype, head_dim=size, rotary_dim=size, interleaved=not module.is_neox_style)
        return Rotation(layer.context, Rotary, spec)

    def forward(x: Tensor, cos: Tensor, sin: Tensor, **others: Any) -> Any:
        refuse_unknown(layer.name, others)
        tokens, heads, size = x.shape[-3:]
        if cos.shape != (tokens, size // 2) or cos.dtype not in (x.dtype, torch.float32) or heads < 2:
            fallbacks.record_engine_code(
                Rotary.name, "a tower rotates with arguments that the op does not take"
            )
            return module.forward_native(x, cos, sin)
        # The op rotates two tensors and may overwrite them, so it gets half of a copy's heads as each.
        by_token = x.movedim(-3, 0).clone(memory_format=torch.contiguous_format)
        first, second = by_token.view(tokens, -1, size).chunk(2, 1)
        rotated = rotation(x.dtype, size)(first, second, cos.contiguous(), sin.contiguous())
        return torch.cat(rotated, 1).view(by_token.shape).movedim(0, -3).contiguous()

    module._forward_method = forward
