"""Attention: over the paged cache, over MLA's latent cache, and within images."""

from __future__ import annotations

from functools import cache
from typing import Any

import torch
from lmdeploy.pytorch.backends.attention import AttentionImpl
from lmdeploy.pytorch.backends.flash_attention import FlashAttentionImpl
from torch import Tensor

from dlpatch.engines.lmdeploy.runner.batch import StepMetadata
from dlpatch.engines.lmdeploy.support import SUPPORT
from dlpatch.engines.shared import active
from dlpatch.kernels.ops import attention
from dlpatch.kernels.ops import cache as paged

__all__ = ["VisionAttention", "paged_attention"]


def _refuse_any(asked: dict[str, object]) -> None:
    for feature, is_asked in asked.items():
        if is_asked:
            SUPPORT.refuse_op(f"attention with {feature}")


def _soft_cap(options: dict[str, Any]) -> float | None:
    # 0.11 spells it "logical".
    cap = options.get("logit_softcapping") or options.get("logical_softcapping")
    return cap if cap and cap > 0 else None


def _window(sliding_window: int | tuple[int, int] | None) -> int | None:
    # A pair counts the tokens to the left and right of the query; a number, as in transformers, includes it.
    size = sliding_window[0] + 1 if isinstance(sliding_window, tuple) else sliding_window
    return size if size and size > 0 else None


def paged_attention(
    num_heads: int,
    head_size: int,
    scale: float | None = None,
    num_kv_heads: int | None = None,
    v_head_size: int | None = None,
    **options: Any,
) -> PagedAttention:
    window, cap = _window(options.get("sliding_window")), _soft_cap(options)
    is_latent = v_head_size not in (None, head_size)
    _refuse_any(
        {
            "ALiBi": options.get("alibi"),
            "sinks": options.get("learnable_sink"),
            "a sparse index": options.get("mla_index_topk"),
            "a block-sparse mask": options.get("block_sparse_size", 1) != 1,
            "no causal mask": not options.get("causal", True),
            "key and value heads of different sizes": is_latent and (num_kv_heads != 1 or window or cap),
        }
    )
    kind = LatentAttention if is_latent else PagedAttention
    return kind(num_heads, head_size, scale, num_kv_heads, v_head_size, None, window, cap)


class PagedAttention(AttentionImpl):
    # A layer does not say its dtype, so the kernels are chosen in the warm-up.
    _kernels: tuple[Any, Any] | None = None

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        k_cache: Tensor,
        v_cache: Tensor,
        attn_metadata: StepMetadata,
        k_scales_zeros: Tensor | None = None,
        v_scales_zeros: Tensor | None = None,
        learnable_sink: Tensor | None = None,
        nsa_indices: Tensor | None = None,
        inplace: bool = False,
    ) -> Tensor:
        if self._kernels is None:
            _refuse_any({"sinks": learnable_sink is not None, "a sparse index": nsa_indices is not None})
            self._kernels = self._build(query.dtype)
        write, attend = self._kernels
        return self._run(write, attend, query, key, value, k_cache, v_cache, attn_metadata.batch)

    def _build(self, dtype: torch.dtype) -> tuple[Any, Any]:
        stored = paged.CacheSpec(dtype=dtype, kv_heads=self.num_kv_heads, head_dim=self.head_size)
        spec = attention.AttentionSpec(
            **vars(stored),
            heads=self.num_heads,
            scale=self.scale,
            sliding_window=self.sliding_window,
            soft_cap=self.logit_softcapping,
        )
        return active.context().build(paged.CacheWrite, stored), active.context().build(
            attention.PagedAttention, spec
        )

    def _run(self, write: Any, attend: Any, query: Tensor, *stored: Any) -> Tensor:
        write(*stored)
        output: Tensor = attend(query, *stored)
        return output


class LatentAttention(PagedAttention):
    """lmdeploy joins latent and rope key into one head, of which the value is the leading part."""

    def _build(self, dtype: torch.dtype) -> tuple[Any, Any]:
        latent, rope = self.v_head_size, self.head_size - self.v_head_size
        stored = paged.LatentCacheSpec(dtype=dtype, latent_dim=latent, rope_dim=rope)
        spec = attention.LatentAttentionSpec(**vars(stored), heads=self.num_heads, scale=self.scale)
        return active.context().build(paged.LatentCacheWrite, stored), active.context().build(
            attention.LatentAttention, spec
        )

    def _run(self, write: Any, attend: Any, query: Tensor, *stored: Any) -> Tensor:
        key, _, joined, _, batch = stored
        sizes = [self.v_head_size, self.head_size - self.v_head_size]
        if not hasattr(joined, "latent_parts"):
            # The layer's memory is cut in two: all latents, then all rope keys. Whoever copies blocks must
            # therefore take them from these parts.
            blocks, block_size = joined.shape[:2]
            parts = joined.view(-1).split_with_sizes([blocks * block_size * size for size in sizes])
            joined.latent_parts = [part.view(blocks, block_size, 1, -1) for part in parts]
        caches = joined.latent_parts
        write(*key[:, 0].split_with_sizes(sizes, -1), *caches, batch)
        output: Tensor = attend(*query.split_with_sizes(sizes, -1), *caches, batch)
        return output


class VisionAttention(FlashAttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_dim: int,
        scale: float | None = None,
        num_kv_heads: int | None = None,
        v_head_dim: int | None = None,
        **options: Any,
    ) -> None:
        _refuse_any(
            {
                "a causal mask and no cache": options.get("causal", True),
                "a window or soft cap and no cache": _window(options.get("sliding_window"))
                or _soft_cap(options),
                "unlike heads and no cache": (num_kv_heads or num_heads, v_head_dim or head_dim)
                != (num_heads, head_dim),
            }
        )
        scale = scale or head_dim**-0.5
        self._kernel = cache(
            lambda dtype, size: active.context().build(
                attention.VisionAttention,
                attention.VisionAttentionSpec(dtype=dtype, heads=num_heads, head_dim=size, scale=scale),
            )
        )

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        q_start_loc: Tensor,
        q_seqlens: Tensor,
        kv_start_loc: Tensor,
        kv_seqlens: Tensor,
        max_q_seqlen: int | None = None,
    ) -> Tensor:
        _refuse_any({"keys of other tokens and no cache": key.shape != query.shape})
        queries, keys, values = (x.flatten(0, -3) for x in (query, key, value))
        # The size is the tensors', because the heads may have been padded since the layer was built.
        output: Tensor = self._kernel(query.dtype, query.shape[-1])(queries, keys, values, q_seqlens.tolist())
        return output.view(query.shape)
