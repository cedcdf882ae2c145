"""The indexer of DeepSeek-V3.2 and its kin on the kernels."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.forward_context import get_forward_context

from dlpatch.checkpoints.cache import int8_indexers
from dlpatch.engines.shared.layers.binder import Binding, Layer
from dlpatch.engines.shared.layers.sparse import CachedIndexer, CachedInt8Indexer
from dlpatch.engines.shared.weights.names import decoder_layer
from dlpatch.engines.vllm.groups.int8 import rounds_index
from dlpatch.engines.vllm.layers.description import description_of
from dlpatch.engines.vllm.pack import SPARSE_ATTENTION
from dlpatch.engines.vllm.runner.step import batch_of
from dlpatch.kernels.contracts import IndexSpec

if TYPE_CHECKING:
    from vllm.model_executor.models.deepseek_v2 import Indexer

__all__ = ["BINDINGS", "latest_indices"]

#: By the module of each `Indexer` class: whether the rotated channels of a head are its last.
_ROTATES_LAST = {"vllm.model_executor.models.deepseek_v2": False, "vllm.models.hy_v4.nvidia.attention": True}
# vLLM keeps the indices in one buffer, which the two halves of an overlapped step would both write.
_INDICES = "sparse_indices"
# By checkpoint. A large model's description is too long to read for each layer.
_INT8_LAYERS: dict[tuple[str, str | None], set[int] | None] = {}


def latest_indices() -> Tensor:
    """Returns what the last indexer of this pass has chosen. A layer without an indexer uses that too."""
    indices: Tensor = get_forward_context().attn_metadata.memo[_INDICES]
    return indices


def _is_indexer(module: Any) -> bool:
    return type(module).__name__ == "Indexer" and type(module).__module__ in _ROTATES_LAST


def _is_int8(name: str) -> bool:
    config = get_current_vllm_config()
    if not rounds_index(config):
        return False
    model = config.model_config
    if (key := (model.model, model.revision)) not in _INT8_LAYERS:
        _INT8_LAYERS[key] = int8_indexers(description_of(model))
    layers = _INT8_LAYERS[key]
    return layers is None or decoder_layer(name) in layers


def _bind_indexer(layer: Layer) -> None:
    SPARSE_ATTENTION.require()
    module: Indexer = layer.module
    heads, size, cache = module.n_head, module.head_dim, module.k_cache
    spec = IndexSpec(dtype=layer.dtype, heads=heads, head_dim=size, top_k=module.topk_tokens)
    choose = (CachedInt8Indexer if _is_int8(cache.prefix) else CachedIndexer)(layer.context, spec)
    first = size - module.rope_dim if _ROTATES_LAST[type(module).__module__] else 0
    rotated = slice(first, first + module.rope_dim)

    def joined(whole: Tensor, part: Tensor) -> Tensor:
        return torch.cat((whole[..., :first], part) if first else (part, whole[..., rotated.stop :]), -1)

    def forward(hidden_states: Tensor, low_rank_query: Tensor, positions: Tensor, rotary: Any) -> None:
        query = module.wq_b(low_rank_query)[0].view(-1, heads, size)
        key, weights = module.wk_weights_proj(hidden_states)[0].split_with_sizes([size, heads], -1)
        key = module.k_norm(key)[:, None]
        query, key = map(joined, (query, key), rotary(positions, query[..., rotated], key[..., rotated]))
        indices = choose(query, key[:, 0], weights, *cache.kv_cache, batch_of(cache))  # type: ignore[call-arg]
        get_forward_context().attn_metadata.memo[_INDICES] = indices

    layer.module.forward, cache.dlpatch_cache_rows, cache.dlpatch_is_index = forward, choose.rows, True


BINDINGS = (
    Binding(_is_indexer, _bind_indexer, covers_children=True),
    Binding(lambda module: "dlpatch_is_index" in vars(module), lambda layer: None),
)
