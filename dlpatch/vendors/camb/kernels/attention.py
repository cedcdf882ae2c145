"""The cache write and attention, on caches that are [blocks, kv_heads, 16, head_dim] to the library."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch_mlu_ops as tmo
from torch import Tensor

from dlpatch.kernels import contracts
from dlpatch.kernels.batch import Batch
from dlpatch.kernels.state import as_stored
from dlpatch.vendors.shared.cuda_like import kv_starts, starts_on_device

__all__ = ["KERNELS"]

_MAX_HEADS_PER_KV_HEAD = 128
_UNLIMITED = -1


class CacheWrite(contracts.CacheWrite):
    def __call__(
        self, key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, batch: Batch
    ) -> None:
        if batch:
            caches = as_stored(key_cache, "head_major"), as_stored(value_cache, "head_major")
            tmo.reshape_paged_cache(key, value, *caches, batch.slots)


class PagedAttention(contracts.PagedAttention):
    @classmethod
    def unsupported(cls, spec: contracts.AttentionSpec) -> str | None:
        if spec.soft_cap:
            return "torch_mlu_ops has no soft cap"
        if spec.heads > spec.kv_heads * _MAX_HEADS_PER_KV_HEAD:
            return f"its decode takes up to {_MAX_HEADS_PER_KV_HEAD} heads for each KV head"
        return None

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, batch: Batch
    ) -> Tensor:
        # Always a new tensor: the output may not be the query.
        result = query.new_empty(query.shape)
        if not batch:
            return result
        window = self.spec.sliding_window
        left = window - 1 if window else _UNLIMITED
        caches = as_stored(key_cache, "head_major"), as_stored(value_cache, "head_major")
        table = batch.block_table.contiguous()
        if batch.is_decode:
            # A graph would freeze the longest length, so it is given as unknown.
            longest = _UNLIMITED if batch.static else max(batch.kv_lens)
            tmo.single_query_cached_kv_attn(
                *(query[:, None], *caches, result[:, None], table, batch.device_kv_lens),
                *(None, None, None),  # scales of quantised caches, and ALiBi
                *(longest, left, _UNLIMITED, self.spec.scale),
            )
        else:
            tmo.flash_attention(
                query,
                *((key, value) if batch.is_fresh else caches),
                *(result, batch.device_query_starts, kv_starts(batch), None, None),
                max_seq_len_q=max(batch.query_lens),
                max_seq_len_kv=max(batch.kv_lens),
                softmax_scale=self.spec.scale,
                is_causal=True,
                window_size_left=left,
                window_size_right=0 if window else _UNLIMITED,
                block_tables=None if batch.is_fresh else table,
            )
        return result


class VisionAttention(contracts.VisionAttention):
    def __call__(self, query: Tensor, key: Tensor, value: Tensor, lengths: Sequence[int]) -> Tensor:
        result = torch.empty_like(query, memory_format=torch.contiguous_format)
        if len(query):
            starts, longest = starts_on_device(lengths, query.device), max(lengths)
            tmo.flash_attention(
                query,
                key,
                value,
                result,
                starts,
                starts,
                None,
                None,
                longest,
                longest,
                self.spec.scale,
                False,
            )
        return result


KERNELS = (CacheWrite, PagedAttention, VisionAttention)
