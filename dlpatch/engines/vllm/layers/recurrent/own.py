"""Layers for dlpatch's own model definitions. Each builds its ops when the binder reaches it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.attention.attention import Attention
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase

from dlpatch.engines.shared.layers.attention import CacheRow
from dlpatch.engines.shared.layers.binder import Binding, Layer, instance_of
from dlpatch.engines.shared.layers.recurrent import Convolution
from dlpatch.engines.shared.layers.sparse import CachedSparseAttention
from dlpatch.engines.vllm.layers.attention import Backend
from dlpatch.engines.vllm.layers.recurrent.states import chain
from dlpatch.engines.vllm.runner.step import batch_of
from dlpatch.kernels import contracts

if TYPE_CHECKING:
    from vllm.config import VllmConfig

__all__ = [
    "BINDINGS",
    "CausalConv",
    "History",
    "HyperMix",
    "PooledIndexer",
    "RelativeAttention",
    "SparseAttention",
    "SparseLatentAttention",
]


class _OwnLayer(ABC):
    @abstractmethod
    def bind(self, layer: Layer) -> None:
        """Builds the ops, and says what the layer keeps between steps."""


class _Keeper(nn.Module, AttentionLayerBase, _OwnLayer):
    """A layer that vLLM gives blocks to. `groups` describes them, from what `bind` has said."""

    kv_cache: tuple[Tensor, ...]

    def __init__(self, prefix: str) -> None:
        super().__init__()
        get_current_vllm_config().compilation_config.static_forward_context[prefix] = self

    def get_attn_backend(self) -> type[Backend]:
        return Backend

    def get_kv_cache_config(self, vllm_config: VllmConfig) -> None:
        return None


class CausalConv(_Keeper):
    """A short convolution of each channel with its own past. The caller has the weight."""

    def __init__(self, channels: int, width: int, prefix: str, silu: bool = False) -> None:
        super().__init__(prefix)
        self._shape: dict[str, Any] = {"channels": channels, "width": width, "silu": silu}

    def bind(self, layer: Layer) -> None:
        spec = contracts.ConvSpec(dtype=layer.dtype, chain=chain(), **self._shape)
        self._convolve = Convolution(layer.context, spec)
        self.dlpatch_states = self._convolve.rows

    def convolve(self, x: Tensor, weight: Tensor) -> Tensor:
        return self._convolve(x, weight, None, self.kv_cache[0], batch_of(self))


class History(CausalConv):
    """Returns [tokens, count, channels]: each token's last inputs, the oldest first, and zeros before any."""

    taps: Tensor

    def __init__(self, channels: int, count: int, prefix: str) -> None:
        super().__init__(count * channels, count, prefix)
        # Each copy of the input has a convolution that picks out one past token.
        self.register_buffer("taps", torch.eye(count).repeat_interleave(channels, 0), persistent=False)
        self._count = count

    def forward(self, x: Tensor) -> Any:
        return self.convolve(torch.cat([x] * self._count, -1), self.taps).unflatten(-1, (self._count, -1))


class HyperMix(nn.Module, _OwnLayer):
    """Reads a block's input from several residual streams. The caller has the weights."""

    def __init__(self, streams: int, size: int, norm_eps: float, eps: float, rounds: int) -> None:
        super().__init__()
        self._shape: dict[str, Any] = {"streams": streams, "size": size, "rounds": rounds}
        self._shape |= {"norm_eps": norm_eps, "eps": eps}

    def bind(self, layer: Layer) -> None:
        spec = contracts.HyperMixSpec(dtype=layer.dtype, **self._shape)
        self.mix = layer.context.build(contracts.HyperMix, spec)


class PooledIndexer(_Keeper):
    """Chooses whole pools of positions. A token's key stands for the pool that would end with it."""

    def __init__(self, heads: int, head_dim: int, top_k: int, pool: int, prefix: str) -> None:
        super().__init__(prefix)
        self._shape = {"heads": heads, "head_dim": head_dim, "top_k": top_k, "pool": pool}

    def bind(self, layer: Layer) -> None:
        spec = contracts.PooledIndexSpec(dtype=layer.dtype, **self._shape)
        stored = contracts.IndexCacheSpec(dtype=layer.dtype, head_dim=spec.head_dim)
        self._write = layer.context.build(contracts.IndexCacheWrite, stored)
        self._choose = layer.context.build(contracts.PooledTopK, spec)
        self.dlpatch_cache_rows = (CacheRow(1, spec.head_dim, layer.dtype),)

    def forward(self, query: Tensor, key: Tensor, weights: Tensor) -> Tensor:
        self._write(key, self.kv_cache[0], batch_of(self))
        return self._choose(query, weights, self.kv_cache[0], batch_of(self))


class SparseLatentAttention(_Keeper):
    """Latent attention over chosen positions, for a model without a rotary embedding."""

    # The op has a rotary part, which zeros fill. Vendors' kernels take this width.
    _ROPE_DIM = 64

    def __init__(self, heads: int, latent_dim: int, scale: float, top_k: int, prefix: str) -> None:
        super().__init__(prefix)
        self._shape: dict[str, Any] = {
            "heads": heads,
            "latent_dim": latent_dim,
            "scale": scale,
            "top_k": top_k,
        }

    def bind(self, layer: Layer) -> None:
        spec = contracts.SparseLatentAttentionSpec(dtype=layer.dtype, rope_dim=self._ROPE_DIM, **self._shape)
        self._attend = CachedSparseAttention(layer.context, spec)
        self.dlpatch_cache_rows = self._attend.rows

    def forward(self, query: Tensor, latent: Tensor, indices: Tensor) -> Tensor:
        zeros, (latents, ropes) = query.new_zeros(*query.shape[:2], self._ROPE_DIM), self.kv_cache
        return self._attend(query, zeros, latent, zeros[:, 0], latents, ropes, indices, batch_of(self))


class _OverKeysAndValues(Attention, _OwnLayer):
    """Attention by an op that vLLM's own layer has no arguments for."""

    def bind(self, layer: Layer) -> None:
        stored = contracts.CacheSpec(dtype=layer.dtype, kv_heads=self.num_kv_heads, head_dim=self.head_size)
        self._write = layer.context.build(contracts.CacheWrite, stored)
        self.dlpatch_cache_rows = (CacheRow(self.num_kv_heads, self.head_size, layer.dtype),) * 2

    def _heads(self, layer: Layer) -> dict[str, Any]:
        shape = {"heads": self.num_heads, "kv_heads": self.num_kv_heads, "head_dim": self.head_size}
        return {"dtype": layer.dtype, "scale": self.impl.scale, **shape}


class RelativeAttention(_OverKeysAndValues):
    """Attention in which each query has its own bias for each distance, and may have its own sink."""

    def __init__(self, *args: Any, window: int | None, rank: int, extent: int, **kwargs: Any) -> None:
        super().__init__(*args, per_layer_sliding_window=window, **kwargs)
        self.dlpatch_window, self._rank, self._extent = window, rank, extent

    def bind(self, layer: Layer) -> None:
        super().bind(layer)
        spec = contracts.RelativeAttentionSpec(
            sliding_window=self.dlpatch_window, rank=self._rank, extent=self._extent, **self._heads(layer)
        )
        self._attend = layer.context.build(contracts.RelativeAttention, spec)

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, relative: Tensor, table: Tensor, sinks: Tensor | None
    ) -> Tensor:
        (keys, values), batch = self.kv_cache, batch_of(self)
        self._write(key, value, keys, values, batch)
        return self._attend(query, keys, values, relative, table, sinks, batch)


class SparseAttention(_OverKeysAndValues):
    """Attention over the positions that an indexer has chosen."""

    def __init__(self, *args: Any, top_k: int, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._top_k = top_k

    def bind(self, layer: Layer) -> None:
        super().bind(layer)
        spec = contracts.SparseAttentionSpec(top_k=self._top_k, **self._heads(layer))
        self._attend = layer.context.build(contracts.SparseAttention, spec)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, indices: Tensor) -> Tensor:
        (keys, values), batch = self.kv_cache, batch_of(self)
        self._write(key, value, keys, values, batch)
        return self._attend(query, keys, values, indices, batch)


BINDINGS = (Binding(instance_of(_OwnLayer), lambda layer: layer.module.bind(layer), covers_children=True),)
