"""The indexer and the attention layer of DeepSeek-V3.2 and GLM-5, in the model's own dtype."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from lmdeploy.pytorch.nn import RMSNorm
from torch import Tensor

from dlpatch.engines.lmdeploy.layers.families.deepseek import project_values
from dlpatch.engines.shared.context import Context
from dlpatch.engines.shared.layers.arguments import refuse_unknown
from dlpatch.engines.shared.layers.binder import Layer
from dlpatch.engines.shared.layers.elementwise import Rotation, first_halves
from dlpatch.engines.shared.layers.sparse import CachedIndexer
from dlpatch.kernels import contracts

if TYPE_CHECKING:
    from lmdeploy.pytorch.engine.cache_engine.schema import BlockCacheGeometry, BlockCacheRequest
    from lmdeploy.pytorch.models.deepseek_v32 import DeepseekV32Attention, Indexer

    from dlpatch.engines.lmdeploy.layers.attention import SparseAttention
    from dlpatch.engines.lmdeploy.runner.batch import StepMetadata

__all__ = ["IndexTopK", "bind_attention", "narrow_norms"]

# The key under which a step's `Batch.memo` has the positions that the last indexer chose.
_CHOSEN = "chosen_positions"
# The scale changes no choice, and the others tune lmdeploy's FP8 kernels.
_WITHOUT_EFFECT = ("softmax_scale", "block_size", "fill", "allow_short_prefill_scoring_skip")


class IndexTopK:
    """Asks the engine for a cache of keys, and chooses each token's positions."""

    #: lmdeploy would have FP8, so it does not pass the dtype. The patch `indexer_in_models_dtype` sets it.
    dtype: torch.dtype
    _indexer: CachedIndexer | None = None

    def __init__(self, context: Context, top_k: int, **options: Any) -> None:
        refuse_unknown("IndexerTopKFP8", options, _WITHOUT_EFFECT)
        self._context, self._top_k = context, top_k

    def get_block_cache_requests(
        self, geometry: BlockCacheGeometry, head_dim: int
    ) -> tuple[BlockCacheRequest, ...]:
        from lmdeploy.pytorch.consts import DSA_INDEXER_K_CACHE_NAME
        from lmdeploy.pytorch.engine.cache_engine.schema import BlockCacheRequest

        shape = (geometry.kernel_block_size, 1, head_dim)
        return (BlockCacheRequest(DSA_INDEXER_K_CACHE_NAME, shape, self.dtype, per_row_contiguous=True),)

    def forward(
        self, query: Tensor, key: Tensor, weights: Tensor, key_cache: Tensor, attn_metadata: StepMetadata
    ) -> Tensor:
        if self._indexer is None:
            _, heads, head_dim = query.shape
            spec = contracts.IndexSpec(dtype=self.dtype, heads=heads, head_dim=head_dim, top_k=self._top_k)
            self._indexer = CachedIndexer(self._context, spec)
        return self._indexer(query, key, weights, key_cache, attn_metadata.batch)


def narrow_norms(layer: Layer) -> None:
    """These models hold their norms' weights in float32, and the kernels take them in the model's dtype."""
    for module in layer.module.modules():
        if isinstance(module, RMSNorm):
            module.weight.data = module.weight.data.to(layer.dtype)


def _indexing(layer: Layer, indexer: Indexer) -> Callable[..., Tensor]:
    """Leaves out the Hadamard transform, which changes no score and only prepares for FP8."""
    spec = contracts.RotarySpec(
        dtype=layer.dtype,
        head_dim=indexer.head_dim,
        rotary_dim=indexer.rope_head_dim,
        interleaved=bool(vars(indexer).get("rope_interleave")),  # only GLM's indexer has the choice
    )
    rotate = Rotation(layer.context, contracts.Rotary, spec)

    def choose(x: Tensor, query_latent: Tensor, angles: tuple[Tensor, Tensor], step: StepMetadata) -> Tensor:
        query = indexer.wq_b(query_latent).view(-1, indexer.n_heads, indexer.head_dim)
        key = indexer.k_norm(indexer.wk(x)).view(-1, 1, indexer.head_dim)
        query, key = rotate(query, key, *first_halves(*angles))
        chosen: Tensor = indexer.indexer_topk(query, key[:, 0], indexer.weights_proj(x)[0], step)
        return chosen

    return choose


def bind_attention(layer: Layer) -> None:
    """A layer without an indexer attends to the positions that an earlier layer chose."""
    module: DeepseekV32Attention = layer.module
    attention: SparseAttention = module.attn_fwd.impl
    choose = module.indexer and _indexing(layer, module.indexer)

    # GLM passes the last two. The memo serves for the buffer, and only a draft model skips its indexer.
    def forward(
        hidden_states: Tensor,
        rotary_pos_emb: tuple[Tensor, Tensor],
        past_key_value: tuple[Tensor, ...],
        attn_metadata: StepMetadata,
        topk_indices_buffer: object = None,
        skip_topk: bool = False,
    ) -> Tensor:
        batch = attn_metadata.batch
        query, _, latent, query_rope, rope, query_latent = module._qkv_proj(
            hidden_states, attention.num_heads
        )
        query_rope, rope = module.apply_rotary_pos_emb(query_rope, rope, *rotary_pos_emb, inplace=False)
        if choose and not skip_topk:
            batch.memo[_CHOSEN] = choose(hidden_states, query_latent, rotary_pos_emb, attn_metadata)
        parts = query[..., : attention.v_head_size], query_rope, latent[:, 0], rope[:, 0]
        return project_values(
            module, attention.attend_to(batch.memo[_CHOSEN], parts, past_key_value[0], batch)
        )

    layer.module.forward = forward
