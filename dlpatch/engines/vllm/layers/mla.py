"""DeepSeek's latent attention (MLA) on the kernels. Its cache holds the latent and the rope key."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.attention.mla_attention import MLAAttention

from dlpatch.engines.shared.layers.arguments import Constructor, refuse_unknown
from dlpatch.engines.shared.layers.attention import CacheRow
from dlpatch.engines.shared.layers.binder import Layer
from dlpatch.engines.shared.layers.int8_cache import latent_attention_for, scales_of
from dlpatch.engines.vllm import compat
from dlpatch.engines.vllm.layers.attention import own_impl
from dlpatch.engines.vllm.runner.step import batch_of
from dlpatch.engines.vllm.support import SUPPORT
from dlpatch.kernels.contracts import LatentAttentionSpec

__all__ = ["CONSTRUCTORS", "bind_latent_attention", "bind_with", "spec_of"]

CONSTRUCTORS = (
    Constructor(
        MLAAttention,
        "num_heads scale qk_nope_head_dim qk_rope_head_dim v_head_dim q_lora_rank kv_lora_rank kv_b_proj "
        "cache_config quant_config prefix attn_backend sliding_window kv_sharing_target_layer_name "
        "use_sparse indexer sinks "
        # These serve vLLM's own kernels, or a shared cache, which is refused.
        "topk_indices_buffer index_group_builder shardq_eligible prefill_backend_cls writes_shared_kv_cache",
    ),
)


def bind_latent_attention(layer: Layer) -> None:
    impl = own_impl(layer)
    if impl.sliding_window or impl.is_sparse:
        SUPPORT.refuse_op("latent attention with a window or an indexer in this release of vLLM", layer.name)
    if impl.sinks is not None:
        SUPPORT.refuse_op("latent attention over all positions with sinks", layer.name)
    attend = latent_attention_for(layer.context, spec_of(layer), scales_of(layer.module))
    bind_with(layer, attend, attend.rows)


def spec_of(layer: Layer) -> LatentAttentionSpec:
    module: MLAAttention = layer.module
    return LatentAttentionSpec(
        dtype=layer.dtype,
        heads=module.num_heads,
        scale=module.scale,
        latent_dim=module.kv_lora_rank,
        rope_dim=module.qk_rope_head_dim,
    )


def bind_with(layer: Layer, attend: Callable[..., Tensor], rows: tuple[CacheRow, ...]) -> None:
    """Absorbs the layer's up-projections around `attend`, which is called as `CachedLatentAttention` is."""
    module: MLAAttention = layer.module
    if own_impl(layer).reads_cache_of:
        SUPPORT.refuse_op("latent attention over another layer's cache", layer.name)
    rope_dim, nope_dim = module.qk_rope_head_dim, module.qk_nope_head_dim
    adapt = compat.LATENT_LORA.read(module)

    def forward(
        query: Tensor, latent: Tensor, rope: Tensor, output_shape: Any = None, **others: Any
    ) -> Tensor:
        refuse_unknown(layer.name, others)
        batch = batch_of(module)
        query_latent, query_rope = _project_heads(query[..., :nope_dim], module.W_UK_T), query[..., nope_dim:]
        if adapt:
            adapt(query[..., :nope_dim].transpose(0, 1), query_latent, is_query=True)
        rope = rope.view(-1, rope_dim)
        output = attend(query_latent, query_rope, latent, rope, *module.kv_cache, batch)
        values = _project_heads(output, module.W_UV)
        if adapt:
            adapt(output.transpose(0, 1), values, is_query=False)
        return values.flatten(1)

    module.forward = forward
    module.dlpatch_cache_rows = rows


def _project_heads(x: Tensor, weights: Tensor) -> Tensor:
    """Multiplies x [tokens, heads, in] by weights [heads, in, out]."""
    result = x.new_empty(*x.shape[:2], weights.shape[-1])
    torch.bmm(x.transpose(0, 1), weights, out=result.transpose(0, 1))
    return result
