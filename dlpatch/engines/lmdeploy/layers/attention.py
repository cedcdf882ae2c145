"""Attention over the paged cache, over MLA's latent cache, and within images."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from lmdeploy.pytorch.backends.attention import AttentionImpl
from lmdeploy.pytorch.backends.flash_attention import FlashAttentionImpl
from lmdeploy.pytorch.distributed import get_tp_world_rank
from torch import Tensor

from dlpatch.engines.lmdeploy.layers.int8_cache import Place
from dlpatch.engines.lmdeploy.runner.batch import StepMetadata
from dlpatch.engines.lmdeploy.support import SUPPORT
from dlpatch.engines.shared.context import Context
from dlpatch.engines.shared.layers.arguments import refuse_unknown
from dlpatch.engines.shared.layers.attention import (
    AlibiAttention,
    CachedAttention,
    SinkAttention,
)
from dlpatch.engines.shared.layers.int8_cache import latent_attention_for, paged_attention_for, scales_of
from dlpatch.engines.shared.layers.spans import ImageAttention, image_runs
from dlpatch.engines.shared.layers.sparse import CachedSparseAttention
from dlpatch.engines.shared.releases import is_installed
from dlpatch.kernels import contracts
from dlpatch.kernels.batch import Batch

__all__ = ["LatentAttention", "SparseAttention", "VisionAttention", "attention_layers", "paged_attention"]


# The key under which a prefill's `Batch.memo` has what each token of a diffusion model sees.
_SPANS = "spans_of_blocks"
# Each of these is honoured or refused, or only chooses among lmdeploy's own kernels.
_KNOWN_WITHOUT_CACHE = ("causal", "sliding_window", "logit_softcapping")
_KNOWN = (
    *_KNOWN_WITHOUT_CACHE,
    "alibi",
    "learnable_sink",
    "mla_index_topk",
    "block_sparse_size",
    "use_flash_mla",
    "num_replicate_kv_heads",
)


def _refuse_variants(variants: dict[str, object]) -> None:
    for variant, is_needed in variants.items():
        if is_needed:
            SUPPORT.refuse_op(f"attention with {variant}")


def _soft_cap(options: dict[str, Any]) -> float | None:
    cap = options.get("logit_softcapping")
    return cap if cap and cap > 0 else None


def _window(sliding_window: int | tuple[int, int] | None) -> int | None:
    # A pair counts the tokens to the left and right of the query; a number, as in transformers, includes it.
    size = sliding_window[0] + 1 if isinstance(sliding_window, tuple) else sliding_window
    return size if size and size > 0 else None


def paged_attention(
    context: Context,
    num_heads: int,
    head_size: int,
    scale: float | None = None,
    num_kv_heads: int | None = None,
    v_head_size: int | None = None,
    **options: Any,
) -> PagedAttention:
    """Builds ordinary, latent or sparse attention, and refuses the variants that no op has."""
    refuse_unknown("Attention", options, _KNOWN)
    window, cap = _window(options.get("sliding_window")), _soft_cap(options)
    is_latent, block_length = v_head_size not in (None, head_size), options.get("block_sparse_size", 1)
    causal = options.get("causal", True) and block_length == 1
    alibi, has_sinks, top_k = (options.get(name) for name in ("alibi", "learnable_sink", "mla_index_topk"))
    _refuse_variants(
        {
            "both ALiBi and sinks": alibi and has_sinks,
            "a latent cache and ALiBi or sinks": is_latent and (alibi or has_sinks),
            "a sparse index and no latent cache": top_k and not is_latent,
            "a block-sparse mask before release 0.17": block_length != 1
            and is_installed("lmdeploy", "<0.17"),
            "a block-sparse mask and ALiBi or sinks": block_length != 1 and (alibi or has_sinks),
            "a latent cache or a window, and no causal mask": not causal and (is_latent or window),
            "key and value heads of different sizes": is_latent and (num_kv_heads != 1 or window or cap),
        }
    )
    kind = SparseAttention if top_k else LatentAttention if is_latent else PagedAttention
    layer = kind(num_heads, head_size, scale, num_kv_heads, v_head_size, alibi, window, cap, causal)
    layer.context, layer.block_length = context, block_length
    return layer


def attention_layers(model: torch.nn.Module) -> list[PagedAttention]:
    """Lists the model's layers that attend over the cache, in order."""
    implementations = (getattr(module, "impl", None) for module in model.modules())
    return [each for each in implementations if isinstance(each, PagedAttention)]


def _alibi_slopes(own_heads: int) -> Tensor:
    """Returns this rank's slopes. The heads beyond a power of two get slopes between those of the others."""
    ranks, rank = get_tp_world_rank("attn")
    power = 1 << ((own_heads * ranks).bit_length() - 1)
    steps = torch.cat((torch.arange(power) + 1.0, torch.arange(power) + 0.5))
    return torch.exp2(-8 / power * steps).narrow(0, rank * own_heads, own_heads)


def _split(joined: Tensor, sizes: Sequence[int]) -> list[Tensor]:
    """Views a cache of whole keys as two: all latents, then all rope keys."""
    blocks, block_size = joined.shape[:2]
    parts = joined.view(-1).split_with_sizes([blocks * block_size * size for size in sizes])
    return [part.view(blocks, block_size, 1, -1) for part in parts]


class PagedAttention(AttentionImpl):
    """Writes a step's keys and values to the cache and attends over it. `paged_attention` makes it."""

    # It is no argument of `__init__`, because an override would make lmdeploy's constructor a seam.
    context: Context
    #: With it, a token attends only within its chunk of the sequence.
    chunk_size: int | None = None
    #: With it, the layer's caches are not those that lmdeploy passes, but lie elsewhere in the same pool.
    place: Place | None = None
    #: With it, a token of an image also sees the later tokens of that image.
    sees_whole_images = False
    #: A token also sees the later tokens of its block, as in a diffusion model.
    block_length = 1
    _layer: Any = None
    _within_blocks: contracts.SpanAttention | None = None
    _within_images: ImageAttention | None = None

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
        if self._layer is None:
            _refuse_variants({"a sparse index that the model passes itself": nsa_indices is not None})
            self._layer = self._build(query, learnable_sink)
        if self._within_images and attn_metadata.images:
            batch = attn_metadata.batch
            runs = image_runs(batch.query_lens, batch.kv_lens, attn_metadata.images)
            output = self._attend(query, key, value, k_cache, v_cache, batch)
            return self._within_images(output, query, k_cache, v_cache, batch, runs)
        if not (self.causal or attn_metadata.is_decoding):
            return self._prefill_blocks(query, key, value, k_cache, v_cache, attn_metadata.batch)
        batch = attn_metadata.batch if self.causal else attn_metadata.unmasked
        if query.dim() == 3:
            return self._attend(query, key, value, k_cache, v_cache, batch)
        return self._attend(query[0], key[0], value[0], k_cache, v_cache, batch)[None]

    def write(self, key: Tensor, value: Tensor, k_cache: Tensor, v_cache: Tensor, batch: Batch) -> None:
        """Writes keys and values that have no queries."""
        if self._layer is None:
            self._layer = self._build(key)
        self._layer.write(key, value, k_cache, v_cache, batch)

    def _prefill_blocks(
        self, query: Tensor, key: Tensor, value: Tensor, k_cache: Tensor, v_cache: Tensor, batch: Batch
    ) -> Tensor:
        if self._within_blocks is None:
            SUPPORT.refuse_op("attention without a causal mask in a prefill")
        if _SPANS not in batch.memo:
            stops = [
                position - position % self.block_length + self.block_length for position in batch.positions
            ]
            batch.memo[_SPANS] = [0] * len(stops), stops
        self._layer.write(key, value, k_cache, v_cache, batch)
        starts, stops = batch.memo[_SPANS]
        output: Tensor = self._within_blocks(query, k_cache, v_cache, starts, stops, batch)
        return output

    def _build(self, query: Tensor, sinks: Tensor | None = None) -> object:
        # MiniCPM3 states another size of head than it has. lmdeploy's kernels go by the tensors too.
        shape: dict[str, Any] = {"heads": self.num_heads, "kv_heads": self.num_kv_heads}
        shape |= {"dtype": query.dtype, "head_dim": query.shape[-1], "scale": self.scale}
        if self.chunk_size:
            is_plain = not (self.logit_softcapping or self.alibi) and sinks is None
            _refuse_variants({"chunks and a soft cap, ALiBi or sinks": not is_plain})
            chunked = contracts.ChunkedAttentionSpec(chunk_size=self.chunk_size, **shape)
            return paged_attention_for(self.context, chunked, scales_of(self))
        masks = {"sliding_window": self.sliding_window, "soft_cap": self.logit_softcapping}
        spec = contracts.AttentionSpec(**masks, **shape)
        if self.block_length != 1:
            _refuse_variants(
                {"a block-sparse mask, and a window or an int8 cache": self.sliding_window or self.place}
            )
            self._within_blocks = self.context.build(contracts.SpanAttention, spec)
        if self.sees_whole_images:
            _refuse_variants({"an int8 cache, within images": self.place})
            self._within_images = ImageAttention(self.context, spec)
        kind = AlibiAttention if self.alibi else CachedAttention if sinks is None else SinkAttention
        by_head = _alibi_slopes(self.num_heads).to(query.device) if self.alibi else sinks
        return paged_attention_for(self.context, spec, scales_of(self), kind, by_head=by_head)

    def _attend(
        self, query: Tensor, key: Tensor, value: Tensor, key_cache: Any, value_cache: Tensor, batch: Batch
    ) -> Tensor:
        caches = self._caches(key_cache) if self.place else (key_cache, value_cache)
        output: Tensor = self._layer(query, key, value, *caches, batch)
        return output

    def _caches(self, key_cache: Any) -> list[Tensor]:
        if not hasattr(key_cache, "kernel_views"):
            # The views stay on the tensor, where the transport of disaggregation finds them.
            key_cache.kernel_views = (
                self.place.views(key_cache, self._layer.rows)
                if self.place
                else _split(key_cache, [row.size for row in self._layer.rows])
            )
        caches: list[Tensor] = key_cache.kernel_views
        return caches


class LatentAttention(PagedAttention):
    """Runs MLA. lmdeploy joins the latent and the rope key into one head, and the value is its first part."""

    def _spec(self, query: Tensor) -> contracts.LatentAttentionSpec:
        return contracts.LatentAttentionSpec(
            dtype=query.dtype,
            heads=self.num_heads,
            latent_dim=self.v_head_size,
            rope_dim=self.head_size - self.v_head_size,
            scale=self.scale,
        )

    def _build(self, query: Tensor, sinks: Tensor | None = None) -> object:
        return latent_attention_for(self.context, self._spec(query), scales_of(self))

    def _attend(
        self, query: Tensor, key: Tensor, value: Tensor, key_cache: Any, value_cache: Tensor, batch: Batch
    ) -> Tensor:
        output: Tensor = self._layer.joined(query, key, self._caches(key_cache), batch)
        return output

    def attend_parts(
        self, query: Tensor, query_rope: Tensor, latent: Tensor, rope: Tensor, key_cache: Any, batch: Batch
    ) -> Tensor:
        """Attends for a model that has not joined the parts."""
        if self._layer is None:
            self._layer = self._build(query)
        output: Tensor = self._layer(query, query_rope, latent, rope, *self._caches(key_cache), batch)
        return output


class SparseAttention(LatentAttention):
    """Runs MLA over the positions that an indexer has chosen."""

    def attend_to(self, chosen: Tensor, parts: Sequence[Tensor], key_cache: Any, batch: Batch) -> Tensor:
        """`parts` are the latent and rope parts of the query, and then those of the key."""
        if self._layer is None:
            if scales := scales_of(self):
                scales.refuse("sparse attention")
            spec = contracts.SparseLatentAttentionSpec(**vars(self._spec(parts[0])), top_k=chosen.shape[1])
            self._layer = CachedSparseAttention(self.context, spec)
        output: Tensor = self._layer(*parts, *self._caches(key_cache), chosen, batch)
        return output


class VisionAttention(FlashAttentionImpl):
    """Attends within each image, without a cache."""

    def __init__(
        self,
        context: Context,
        num_heads: int,
        head_dim: int,
        scale: float | None = None,
        num_kv_heads: int | None = None,
        v_head_dim: int | None = None,
        **options: Any,
    ) -> None:
        refuse_unknown("FlashAttention", options, _KNOWN_WITHOUT_CACHE)
        _refuse_variants(
            {
                "a causal mask and no cache": options.get("causal", True),
                "a window or soft cap and no cache": _window(options.get("sliding_window"))
                or _soft_cap(options),
                "heads of different sizes or numbers and no cache": (
                    num_kv_heads or num_heads,
                    v_head_dim or head_dim,
                )
                != (num_heads, head_dim),
            }
        )
        scale = scale or head_dim**-0.5
        self._kernel = cache(
            lambda dtype, size: context.build(
                contracts.VisionAttention,
                contracts.VisionAttentionSpec(dtype=dtype, heads=num_heads, head_dim=size, scale=scale),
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
        _refuse_variants({"keys of other tokens and no cache": key.shape != query.shape})
        queries, keys, values = (x.flatten(0, -3) for x in (query, key, value))
        output: Tensor = self._kernel(query.dtype, query.shape[-1])(queries, keys, values, q_seqlens.tolist())
        return output.view(query.shape)
