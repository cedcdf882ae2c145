"""Pads the heads of Qwen2-VL's and Qwen2.5-VL's vision towers, once, in their weights."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from dlpatch.engines.lmdeploy.layers.elementwise import Rotary
from dlpatch.engines.shared.context import Context
from dlpatch.engines.shared.layers.vision_heads import pad_angles, pad_heads
from dlpatch.engines.shared.quantised.load import packing_of

if TYPE_CHECKING:
    from lmdeploy.pytorch.models.qwen2_5_vl import Qwen2_5_VLVisionAttention
    from lmdeploy.pytorch.models.qwen2_vl import VisionAttention
    from lmdeploy.pytorch.nn.linear.default import QKVBaseLinear

__all__ = ["pad_towers"]

_ATTENTION_MODULES = ("qwen2_vl.VisionAttention", "qwen2_5_vl.Qwen2_5_VLVisionAttention")


class _PaddedRotary(Rotary):
    def forward(
        self, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        cos, sin = (pad_angles(x[:, : x.shape[-1] // 2], query.shape[-1]).repeat(1, 2) for x in (cos, sin))
        return super().forward(query, key, cos, sin, *args, **kwargs)


def pad_towers(context: Context, model: nn.Module, size: int) -> None:
    """Pads every smaller head to `size`. A tower with quantised weights stays as it is."""
    for module in model.modules():
        if f"{type(module).__module__}.{type(module).__name__}".endswith(_ATTENTION_MODULES):
            _pad(context, module, size)


def _pad(context: Context, attention: VisionAttention | Qwen2_5_VLVisionAttention, size: int) -> None:
    qkv: QKVBaseLinear = attention.qkv
    output, head = attention.proj, attention.head_dim
    if head >= size or packing_of(qkv) or packing_of(output):
        return
    for parameter, axis in ((qkv.weight, 0), (qkv.bias, 0), (output.weight, 1)):
        parameter.data = pad_heads(parameter.data, axis, head, size)
    qkv.head_size = qkv.head_size_v = size
    qkv.all_out_features = [features // head * size for features in qkv.all_out_features]
    attention.apply_rotary_pos_emb.impl = _PaddedRotary(context)
