"""The cache write on mcoplib, and attention on MetaX's flash_attn, which reads the paged cache itself."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

import torch
from flash_attn import flash_attn_varlen_func, flash_attn_with_kvcache
from torch import Tensor

from dlpatch.kernels import contracts
from dlpatch.kernels.batch import Batch
from dlpatch.vendors.maca.kernels.library import cache_ops
from dlpatch.vendors.shared.cuda_like import kv_starts, starts_on_device

__all__ = ["KERNELS"]

_MAX_HEAD_DIM = 512


def _unsupported_head(head_dim: int) -> str | None:
    if head_dim % 8 or head_dim > _MAX_HEAD_DIM:
        return f"flash_attn takes head sizes that are multiples of 8 up to {_MAX_HEAD_DIM}, not {head_dim}"
    return None


@cache
def _unit_scale(device: torch.device) -> Tensor:
    return torch.ones((), dtype=torch.float32, device=device)


class CacheWrite(contracts.CacheWrite):
    def __call__(
        self, key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, batch: Batch
    ) -> None:
        if not batch:
            return
        if self not in batch.memo:
            batch.memo[self] = batch.slots.long()
        # The op knows only the stride between tokens.
        key, value = (x.flatten(1).view(x.shape) for x in (key, value))
        one = _unit_scale(key.device)
        cache_ops.reshape_and_cache_flash(
            key, value, key_cache, value_cache, batch.memo[self], "auto", one, one
        )


class PagedAttention(contracts.PagedAttention):
    @classmethod
    def unsupported(cls, spec: contracts.AttentionSpec) -> str | None:
        return _unsupported_head(spec.head_dim)

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, batch: Batch
    ) -> Tensor:
        if not batch:
            return torch.empty_like(query)
        spec = self.spec
        options = {
            "softmax_scale": spec.scale,
            "causal": True,
            "window_size": (spec.sliding_window - 1, 0) if spec.sliding_window else (-1, -1),
            "softcap": spec.soft_cap or 0.0,
        }
        result: Tensor
        if batch.is_decode:
            table, lengths = batch.block_table, batch.device_kv_lens
            result = flash_attn_with_kvcache(
                query[:, None], key_cache, value_cache, block_table=table, cache_seqlens=lengths, **options
            )
            return result[:, 0]
        keys, values, table_or_none = (
            (key, value, None) if batch.is_fresh else (key_cache, value_cache, batch.block_table)
        )
        result = flash_attn_varlen_func(
            query,
            keys,
            values,
            cu_seqlens_q=batch.device_query_starts,
            cu_seqlens_k=kv_starts(batch),
            max_seqlen_q=max(batch.query_lens),
            max_seqlen_k=max(batch.kv_lens),
            block_table=table_or_none,
            **options,
        )
        return result


class VisionAttention(contracts.VisionAttention):
    @classmethod
    def unsupported(cls, spec: contracts.VisionAttentionSpec) -> str | None:
        return _unsupported_head(spec.head_dim)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, lengths: Sequence[int]) -> Tensor:
        if not len(query):
            return torch.empty_like(query)
        starts, longest = starts_on_device(lengths, query.device), max(lengths)
        result: Tensor = flash_attn_varlen_func(
            query, key, value, starts, starts, longest, longest, softmax_scale=self.spec.scale, causal=False
        )
        return result


KERNELS = (CacheWrite, PagedAttention, VisionAttention)
