"""Latent attention over the positions that an indexer has chosen, or over those of a window."""

from __future__ import annotations

from collections.abc import Callable
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.attention.mla_attention import MLAAttention

from dlpatch.engines.shared.layers.binder import Binding, Layer
from dlpatch.engines.shared.layers.int8_cache import scales_of
from dlpatch.engines.shared.layers.sparse import CachedInt8SparseAttention, CachedSparseAttention
from dlpatch.engines.vllm.groups.int8 import rounds_latent
from dlpatch.engines.vllm.layers import mla
from dlpatch.engines.vllm.layers.attention import own_impl
from dlpatch.engines.vllm.layers.sparse.indexer import latest_indices
from dlpatch.engines.vllm.pack import SPARSE_ATTENTION
from dlpatch.engines.vllm.support import SUPPORT
from dlpatch.kernels.batch import Batch
from dlpatch.kernels.contracts import SparseLatentAttentionSpec

__all__ = ["BINDINGS"]


def _is_partial(module: Any) -> bool:
    return type(module) is MLAAttention and bool(module.use_sparse or module.sliding_window)


def _bind(layer: Layer) -> None:
    SPARSE_ATTENTION.require()
    module: MLAAttention = layer.module
    impl = own_impl(layer)
    if scales := scales_of(module):
        scales.refuse("latent attention with an indexer or a window")
    if module.use_sparse and impl.sliding_window:
        SUPPORT.refuse_op("sparse attention with a sliding window", layer.name)
    choose: Callable[[Batch], Tensor]
    if window := impl.sliding_window:
        top_k, choose = window, lambda batch: _window_positions(batch, window)
    else:
        top_k, choose = _top_k(layer), lambda batch: latest_indices()
    spec = SparseLatentAttentionSpec(**vars(mla.spec_of(layer)), top_k=top_k)
    attention: CachedSparseAttention | CachedInt8SparseAttention
    if not rounds_latent(get_current_vllm_config()):
        attention = CachedSparseAttention(layer.context, spec, impl.sinks)
    elif impl.sinks is None:
        attention = CachedInt8SparseAttention(layer.context, spec)
    else:
        SUPPORT.refuse_op("sparse attention with sinks over an int8 cache", layer.name)

    def attend(*arguments: Any) -> Tensor:
        *tensors, batch = arguments
        return attention(*tensors, choose(batch), batch)  # type: ignore[call-arg]

    mla.bind_with(layer, attend, attention.rows)
    module.dlpatch_window = window


def _top_k(layer: Layer) -> int:
    """Returns that of the indexer which chooses for the layer."""
    layers = get_current_vllm_config().compilation_config.static_forward_context.values()
    earlier = [*takewhile(lambda other: other is not layer.module, layers), layer.module]
    indexers: list[Any] = [it.indexer for it in earlier if isinstance(it, MLAAttention) and it.indexer]
    if not indexers:
        SUPPORT.refuse(
            f"a pipeline stage that begins with {layer.name}, whose sparse indexer is in another,",
            "Set VLLM_PP_LAYER_PARTITION so that each stage begins with a layer that has its own.",
        )
    return int(indexers[-1].topk_tokens)


def _window_positions(batch: Batch, window: int) -> Tensor:
    own = batch.device_positions.int()[:, None]
    first = (own - (window - 1)).clamp(min=0)
    positions = first + torch.arange(window, dtype=torch.int32, device=own.device)
    return positions.masked_fill(positions > own, -1)


BINDINGS = (Binding(_is_partial, _bind, covers_children=True, constructors=mla.CONSTRUCTORS),)
