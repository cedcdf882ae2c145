"""DeepSeek's attention layer, without the copies that join the two parts of each head."""

from __future__ import annotations

from typing import TYPE_CHECKING

from torch import Tensor

from dlpatch.engines.shared.layers.binder import Layer

if TYPE_CHECKING:
    from lmdeploy.pytorch.models.deepseek_v2 import DeepseekV2Attention

    from dlpatch.engines.lmdeploy.layers.attention import LatentAttention
    from dlpatch.engines.lmdeploy.runner.batch import StepMetadata

__all__ = ["bind_attention", "project_values"]


def project_values(module: DeepseekV2Attention, attended: Tensor) -> Tensor:
    """Takes each head from the latent space to its values, and all heads to the layer's output."""
    values = attended.new_empty(*attended.shape[:2], module.v_head_dim)
    module.vc(attended, values)
    output: Tensor = module.o_proj(values.flatten(1)[None])
    return output


def bind_attention(layer: Layer) -> None:
    """lmdeploy copies the rotated parts behind the latent ones, and the kernels would take them out again."""
    module: DeepseekV2Attention = layer.module
    attention: LatentAttention = module.attn_fwd.impl

    def forward(
        hidden_states: Tensor,
        rotary_pos_emb: tuple[Tensor, Tensor],
        past_key_value: tuple[Tensor, ...],
        attn_metadata: StepMetadata,
    ) -> Tensor:
        query, _, latent, query_rope, rope = module._qkv_proj(hidden_states, num_heads=attention.num_heads)
        query_rope, rope = module.apply_rotary_pos_emb(query_rope, rope, *rotary_pos_emb, inplace=False)
        query_latent = query[..., : attention.v_head_size]
        attended = attention.attend_parts(
            query_latent, query_rope, latent[:, 0], rope[:, 0], past_key_value[0], attn_metadata.batch
        )
        return project_values(module, attended)

    layer.module.forward = forward
