"""Attention on A2 and A3: npu_fused_infer_attention_score, with the tokens of all sequences end to end."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from itertools import accumulate

import torch
import torch_npu
from torch import Tensor

from dlpatch.kernels.batch import Batch
from dlpatch.kernels.ops.attention import (
    AttentionSpec,
    LatentAttention,
    LatentAttentionSpec,
    PagedAttention,
    VisionAttention,
    VisionAttentionSpec,
)
from dlpatch.vendors.ascend.installation import chip
from dlpatch.vendors.ascend.kernels.support import attention_bounds, first_violation, unsupported

__all__ = [
    "FusedLatentAttention",
    "FusedPagedAttention",
    "FusedVisionAttention",
    "beyond_limits",
    "head_rules",
]

_OP = "npu_fused_infer_attention_score"
_FULL, _CAUSAL = 0, 3
_MASK_SIZE = 2048
_MAX_HEADS = 256
_MAX_GROUP = 64


@cache
def _causal_mask(device: torch.device) -> Tensor:
    """Returns the mask, which is true above the diagonal. The op tiles it over any length."""
    return torch.ones(_MASK_SIZE, _MASK_SIZE, dtype=torch.bool, device=device).triu_(1)


def head_rules(spec: AttentionSpec) -> list[tuple[bool, str]]:
    return [
        (spec.heads <= _MAX_HEADS, f"at most {_MAX_HEADS} heads"),
        (spec.heads <= _MAX_GROUP * spec.kv_heads, f"at most {_MAX_GROUP} query heads to a key head"),
        (not spec.soft_cap, "no soft cap"),
    ]


def beyond_limits(batch: Batch, paged: Tensor, window: int | None = None) -> str | None:
    """Returns why the chip's attention op cannot run this step. For a graph, every length counts."""
    if "longest" not in batch.memo:
        batch.memo["longest"] = (
            batch.block_table.shape[1] * paged.shape[1] if batch.static else max(batch.kv_lens)
        )
    longest, limits = batch.memo["longest"], attention_bounds()
    return first_violation(
        (paged.shape[1] in chip().limits.block_sizes, f"a block size that {chip().name} does not take"),
        (len(batch) <= limits.max_sequences, f"a batch of more than {limits.max_sequences} sequences"),
        (longest <= limits.max_context, f"a context of more than {limits.max_context} tokens"),
        (longest <= (window or longest), "a context beyond the sliding window, which fused decode ignores"),
    )


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    scale: float,
    causal: bool,
    kv_heads: int,
    query_ends: list[int],
    paged: Batch | None = None,
    ropes: tuple[Tensor, Tensor] | tuple[None, None] = (None, None),
) -> Tensor:
    result: Tensor = torch_npu.npu_fused_infer_attention_score(
        query.contiguous(),
        key.contiguous(),
        value.contiguous(),
        query_rope=ropes[0],
        key_rope=ropes[1],
        input_layout="TND",
        num_heads=query.shape[1],
        num_key_value_heads=kv_heads,
        scale=scale,
        sparse_mode=_CAUSAL if causal else _FULL,
        atten_mask=_causal_mask(query.device) if causal else None,
        actual_seq_lengths=query_ends,
        # Cumulative too without a block table, but one for each sequence with it.
        actual_seq_lengths_kv=query_ends if paged is None else list(paged.kv_lens),
        block_table=None if paged is None else paged.block_table.contiguous(),
        block_size=0 if paged is None else key.shape[1],
    )[0]
    return result


class FusedPagedAttention(PagedAttention):
    @classmethod
    def unsupported(cls, spec: AttentionSpec) -> str | None:
        head_size = spec.head_dim in (128, 192), f"head size 128 or 192, not {spec.head_dim}"
        return unsupported(spec, _OP, head_size, *head_rules(spec))

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, batch: Batch
    ) -> Tensor:
        spec = self.spec
        if not batch:
            return torch.empty_like(query)
        if reason := beyond_limits(batch, key_cache, spec.sliding_window):
            self.fall_back(reason)
            return super().__call__(query, key, value, key_cache, value_cache, batch)
        if not batch.is_fresh:
            key, value = key_cache.flatten(2), value_cache.flatten(2)
        return _attend(
            query,
            key,
            value,
            scale=spec.scale,
            causal=not batch.is_decode,
            kv_heads=spec.kv_heads,
            query_ends=batch.query_starts[1:],
            paged=None if batch.is_fresh else batch,
        )


class FusedLatentAttention(LatentAttention):
    @classmethod
    def unsupported(cls, spec: LatentAttentionSpec) -> str | None:
        sizes = spec.latent_dim, spec.rope_dim
        return unsupported(
            spec,
            _OP,
            (sizes == (512, 64), f"latent and rope sizes (512, 64), not {sizes}"),
            (
                spec.heads in (1, 2, 4, 8, 16, 32, 64, 128),
                f"a power of two up to 128 heads, not {spec.heads}",
            ),
        )

    def __call__(
        self, query_latent: Tensor, query_rope: Tensor, latent_cache: Tensor, rope_cache: Tensor, batch: Batch
    ) -> Tensor:
        if not batch:
            return torch.empty_like(query_latent)
        if reason := beyond_limits(batch, latent_cache):
            self.fall_back(reason)
            return super().__call__(query_latent, query_rope, latent_cache, rope_cache, batch)
        latents = latent_cache.flatten(2)
        return _attend(
            query_latent,
            latents,
            latents,
            scale=self.spec.scale,
            causal=not batch.is_decode,
            kv_heads=1,
            query_ends=batch.query_starts[1:],
            paged=batch,
            ropes=(query_rope.contiguous(), rope_cache.flatten(2)),
        )


class FusedVisionAttention(VisionAttention):
    @classmethod
    def unsupported(cls, spec: VisionAttentionSpec) -> str | None:
        return unsupported(
            spec,
            _OP,
            (spec.head_dim == 128, f"head size 128, not {spec.head_dim}"),
            (spec.heads <= _MAX_HEADS, f"at most {_MAX_HEADS} heads"),
        )

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, lengths: Sequence[int]) -> Tensor:
        if not len(query):
            return torch.empty_like(query)
        if len(lengths) > attention_bounds().max_sequences:
            self.fall_back(f"more than {attention_bounds().max_sequences} images or windows at once")
            return super().__call__(query, key, value, lengths)
        spec, ends = self.spec, list(accumulate(lengths))
        return _attend(
            query, key, value, scale=spec.scale, causal=False, kv_heads=spec.heads, query_ends=ends
        )
