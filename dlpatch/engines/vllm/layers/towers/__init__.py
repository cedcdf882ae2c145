"""The towers that encode images, videos and sounds, bound by the layers that they share."""

from __future__ import annotations

from vllm.model_executor.layers.attention.mm_encoder_attention import MMEncoderAttention
from vllm.model_executor.layers.rotary_embedding.common import ApplyRotaryEmb

from dlpatch.engines.shared.layers.arguments import Constructor
from dlpatch.engines.shared.layers.binder import Binding, exactly, instance_of
from dlpatch.engines.vllm.layers.towers import attention, of_transformers, rotation

__all__ = ["BINDINGS"]

BINDINGS = (
    Binding(
        instance_of(MMEncoderAttention),
        attention.bind_attention,
        constructors=[Constructor(MMEncoderAttention, "num_heads head_size scale num_kv_heads prefix")],
    ),
    Binding(
        exactly(ApplyRotaryEmb),
        rotation.bind_rotation,
        constructors=[Constructor(ApplyRotaryEmb, "enforce_enable is_neox_style enable_fp32_compute")],
    ),
    Binding(of_transformers.is_attention, of_transformers.bind_attention),
    # These take places in an image. The row for a decoder's angles would take them for places in a text.
    Binding(of_transformers.computes_angles, lambda layer: None),
)
