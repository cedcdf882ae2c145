"""GLM-5.3: an indexer that pools its keys, and several residual streams."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from sglang.srt.layers.attention.dsa.dsa_indexer_kpool import IndexerKPool
from sglang.srt.models.glm5_next import Glm5NextDecoderLayer
from torch import Tensor
from torch.nn import functional

from dlpatch.engines.sglang.layers.caches import ModelCaches, caches_of
from dlpatch.engines.sglang.layers.hybrids.parts import History, PooledIndexer
from dlpatch.engines.sglang.layers.sparse import INDEXER_ARGUMENTS
from dlpatch.engines.sglang.support import SUPPORT
from dlpatch.engines.shared.layers.arguments import Constructor
from dlpatch.engines.shared.layers.binder import Binding, Layer, exactly
from dlpatch.kernels import contracts

if TYPE_CHECKING:
    from sglang.srt.configs.model_config import ModelConfig

__all__ = ["bindings"]

_INDEXER = Constructor(IndexerKPool, f"{INDEXER_ARGUMENTS} skip_rope")


def bindings(config: ModelConfig) -> list[Binding]:
    return [
        Binding(exactly(IndexerKPool), partial(_bind_indexer, caches_of(config)), constructors=[_INDEXER]),
        Binding(exactly(Glm5NextDecoderLayer), _bind_streams),
    ]


def _bind_indexer(caches: ModelCaches, layer: Layer) -> None:
    module: IndexerKPool = layer.module
    if not module.skip_rope:
        SUPPORT.refuse_op("sparse attention whose pooled keys have a rotary embedding", layer.name)
    heads, size, pool = module.n_heads, module.head_dim, module.index_kpool
    spec = contracts.PooledIndexSpec(
        dtype=layer.dtype, heads=heads, head_dim=size, top_k=module.index_topk, pool=pool
    )
    history, choose = History(caches, layer, 2 * size, pool), PooledIndexer(caches, layer, spec)

    def forward(
        x: Tensor, q_lora: Tensor, positions: Tensor, forward_batch: Any, layer_id: int, return_indices: bool
    ) -> Tensor | None:
        own = module.k_norm(module.wk(x)[0]), functional.linear(x, module.index_kpool_compress_gate)
        keys, gates = history(torch.cat(own, -1)).chunk(2, -1)
        key = ((gates + module.index_kpool_compress_ape).softmax(1) * keys).sum(1).to(x.dtype)
        query = module.wq_b(q_lora)[0].unflatten(-1, (heads, size))
        indices = choose(query, key, module.weights_proj(x.float())[0])
        return indices if return_indices else None

    layer.module.forward = forward


def _bind_streams(layer: Layer) -> None:
    config = layer.module.config
    if not config.mhc:
        return
    spec = contracts.HyperMixSpec(
        dtype=layer.dtype,
        streams=config.hc_mult,
        size=config.hidden_size,
        norm_eps=config.rms_norm_eps,
        eps=config.hc_eps,
        rounds=config.hc_sinkhorn_iters,
    )
    mix, shape = layer.context.build(contracts.HyperMix, spec), (-1, spec.streams, spec.size)

    def read(weight: Tensor, scale: Tensor, base: Tensor, streams: Tensor, *fused_norm: Any) -> Any:
        x, shares, mixes = mix(streams.view(shape), weight, scale, base)
        # The last value tells SGLang that the norm is still to do.
        return x, mixes, shares, False

    layer.module._hc_pre = read
