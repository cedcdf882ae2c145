"""DeepSeek's latent attention on the kernels. The cache holds the latent and the rope key, never heads."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from vllm.forward_context import get_forward_context

from dlpatch.engines.shared import active
from dlpatch.engines.vllm.support import SUPPORT
from dlpatch.kernels.contracts import LatentAttention, LatentAttentionSpec, LatentCacheSpec, LatentCacheWrite


def bind_latent_attention(layer: Any, dtype: torch.dtype) -> None:
    if layer.impl.sliding_window:
        SUPPORT.refuse_op("latent attention with a sliding window", layer.layer_name)
    latent, rope, plain = layer.kv_lora_rank, layer.qk_rope_head_dim, layer.qk_nope_head_dim
    write = active.context().build(
        LatentCacheWrite, LatentCacheSpec(dtype=dtype, latent_dim=latent, rope_dim=rope)
    )
    spec = LatentAttentionSpec(
        dtype=dtype, heads=layer.num_heads, scale=layer.scale, latent_dim=latent, rope_dim=rope
    )
    attend = active.context().build(LatentAttention, spec)

    def forward(query: Tensor, new_latent: Tensor, new_rope: Tensor, **unused: Any) -> Tensor:
        batch = get_forward_context().attn_metadata
        latents, ropes = layer.kv_cache
        write(new_latent, new_rope.view(-1, rope), latents, ropes, batch)
        absorbed = _by_head(query[..., :plain], layer.W_UK_T)
        mixed = attend(absorbed, query[..., plain:], latents, ropes, batch)
        return _by_head(mixed, layer.W_UV).flatten(1)

    layer.forward = forward
    layer.cache_rows = ((1, latent), (1, rope))


def _by_head(x: Tensor, weights: Tensor) -> Tensor:
    """x [tokens, heads, in] times weights [heads, in, out]."""
    return torch.bmm(x.transpose(0, 1), weights).transpose(0, 1).contiguous()
