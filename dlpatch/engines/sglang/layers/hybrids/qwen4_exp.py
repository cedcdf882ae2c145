"""Qwen4: attention over pools that an indexer chooses, and embeddings of the last few tokens."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from sglang.srt.models.qwen4_exp import (
    Qwen4ExpAttentionDecoderLayer,
    Qwen4ExpNGramEmbedding,
    Qwen4ExpPLELayer,
)
from torch import Tensor
from torch.nn import functional

from dlpatch.engines.sglang.layers.caches import ModelCaches, caches_of
from dlpatch.engines.sglang.layers.hybrids.parts import History, KeysAndValues, PooledIndexer
from dlpatch.engines.sglang.layers.recurrent.backend import state_batch
from dlpatch.engines.sglang.support import SUPPORT
from dlpatch.engines.shared.layers.binder import Binding, Layer, exactly
from dlpatch.engines.shared.layers.elementwise import Rotation
from dlpatch.engines.shared.layers.recurrent import Convolution
from dlpatch.kernels import contracts

if TYPE_CHECKING:
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.layers.attention.qsa.qsa_indexer import QSAIndexer

__all__ = ["bindings"]

# Every dtype of a state holds one byte of a token's id exactly.
_BYTE, _BYTES_OF_AN_ID = 256, 3


def bindings(config: ModelConfig) -> list[Binding]:
    caches = caches_of(config)
    return [
        Binding(exactly(Qwen4ExpAttentionDecoderLayer), partial(_bind_attention, caches)),
        Binding(exactly(Qwen4ExpPLELayer), partial(_bind_dilated_convolution, caches)),
        Binding(exactly(Qwen4ExpNGramEmbedding), partial(_bind_ngrams, caches)),
    ]


def _bind_attention(caches: ModelCaches, layer: Layer) -> None:
    module: Qwen4ExpAttentionDecoderLayer = layer.module
    if not module.is_qsa:
        return
    cache, indexer = KeysAndValues(caches, layer, module.attn), module.indexer
    spec = contracts.SparseAttentionSpec(**cache.sizes, top_k=indexer.token_topk + indexer.compress_ratio - 1)
    attend = layer.context.build(contracts.SparseAttention, spec)

    def forward(
        q: Tensor, k: Tensor, v: Tensor, forward_batch: Any, topk_indices: Tensor, output_gate: Any = None
    ) -> Tensor:
        keys, values, batch = cache.write(k, v)
        output = attend(q.unflatten(-1, (spec.heads, -1)), keys, values, topk_indices, batch).flatten(1)
        return output if output_gate is None else output * output_gate.flatten(1).sigmoid()

    module.attn.forward = forward
    layer.module._compute_qsa_topk_indices = _indexer(caches, layer, indexer)


def _indexer(caches: ModelCaches, layer: Layer, module: QSAIndexer) -> Any:
    heads, size, pool, rotary = (
        module.index_n_heads,
        module.index_head_dim,
        module.compress_ratio,
        module.rotary_emb,
    )
    if module.index_kv_heads != 1 or module.token_topk % pool or not rotary.is_neox_style:
        SUPPORT.refuse_op(
            "sparse attention with an indexer other than that of the published Qwen4", layer.name
        )
    spec = contracts.PooledIndexSpec(
        dtype=layer.dtype, heads=heads, head_dim=size, top_k=module.token_topk, pool=pool
    )
    turned = rotary.rotary_dim
    turning = contracts.RotarySpec(dtype=layer.dtype, head_dim=size, rotary_dim=turned)
    rotate, choose = Rotation(layer.context, contracts.Rotary, turning), PooledIndexer(caches, layer, spec)
    history = History(caches, layer, size + turned, pool)
    # The embedding turns this head into its cosines and sines, whatever the axes of the positions.
    probe = (torch.arange(rotary.head_size) < turned // 2).to(layer.context.device.torch_device, layer.dtype)

    def indices(hidden_states: Tensor, positions: Tensor, forward_batch: Any) -> Tensor:
        projected = module.index_qk_proj(hidden_states)[0].unflatten(-1, (heads + 1, size))
        angles = rotary(positions, *probe.repeat(2, len(projected), 1))[0][:, :turned]
        keys, past_angles = history(torch.cat((projected[:, -1], angles), -1)).split_with_sizes(
            [size, turned], -1
        )
        query, key = (
            module.q_layernorm(projected[:, :-1].contiguous()),
            module.k_layernorm(keys.mean(1))[:, None],
        )
        query = rotate(query, key.clone(), *angles.chunk(2, -1))[0]
        # A pool's key is at the pool's first position.
        key = rotate(key, key.clone(), *past_angles[:, 0].chunk(2, -1))[0]
        return choose(query, key[:, 0], query.new_ones(query.shape[:2]))

    return indices


def _bind_dilated_convolution(caches: ModelCaches, layer: Layer) -> None:
    module: Qwen4ExpPLELayer = layer.module
    spec = contracts.ConvSpec(
        dtype=layer.dtype, channels=module.conv_channels, width=module.short_conv_state_len + 1
    )
    convolve, gap = Convolution(layer.context, spec), module.short_conv_dilation - 1
    state = caches.new_state(convolve.rows)

    def short_conv(x: Tensor, forward_batch: Any, batch: Any) -> Tensor:
        taps = functional.pad(module.conv1d.weight[..., None], (gap, 0)).flatten(1)[:, gap:].contiguous()
        return convolve(x, taps, module.conv1d.bias, state.tensors[0], state_batch())

    layer.module._short_conv = short_conv


def _bind_ngrams(caches: ModelCaches, layer: Layer) -> None:
    module: Qwen4ExpNGramEmbedding = layer.module
    history = History(caches, layer, _BYTES_OF_AN_ID, module.ngram_size)
    places = (_BYTE ** torch.arange(_BYTES_OF_AN_ID)).to(layer.context.device.torch_device)

    def compute_ngram_ids(batch: Any) -> Any:
        # Ids are kept plus one, so that the zeros before a sequence are no token.
        digits = (batch.input_ids[:, None] + 1) // places % _BYTE
        ids = (history(digits.to(layer.dtype)).long() * places).sum(-1) - 1
        return module._hash_contexts(ids.masked_fill(ids < 0, module.eos_token_id))

    layer.module.compute_ngram_ids = compute_ngram_ids
