"""Attention on 310P, which has one op for paged decode and another for one unpaged sequence."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch_npu
from torch import Tensor

from dlpatch.kernels.batch import Batch
from dlpatch.kernels.ops.attention import AttentionSpec, PagedAttention, VisionAttention, VisionAttentionSpec
from dlpatch.vendors.ascend.kernels.attention import beyond_limits, head_rules
from dlpatch.vendors.ascend.kernels.support import attention_bounds, unsupported

__all__ = ["PromptVisionAttention", "SplitPagedAttention"]

_UNBOUNDED = 2147483647
_HIGH_PRECISION = 0
#: The mask is as large as the scores, so a long prompt goes in chunks.
_QUERIES_PER_CHUNK = 2048
#: The longest row of a cache block that the decode op takes.
_MAX_ROW = 65535


def _head_size_rule(size: int) -> tuple[bool, str]:
    return size % 16 == 0 and size <= 512, f"a head size that is a multiple of 16 up to 512, not {size}"


def _attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    """Attends within one sequence, with as many key heads as query heads."""
    result: Tensor = torch_npu.npu_prompt_flash_attention(
        query.contiguous()[None],
        key.contiguous()[None],
        value.contiguous()[None],
        atten_mask=mask,
        num_heads=query.shape[1],
        scale_value=scale,
        pre_tokens=_UNBOUNDED,
        next_tokens=_UNBOUNDED,
        input_layout="BSND",
    )
    return result[0]


class SplitPagedAttention(PagedAttention):
    @classmethod
    def unsupported(cls, spec: AttentionSpec) -> str | None:
        row = spec.kv_heads * spec.head_dim <= _MAX_ROW, f"at most {_MAX_ROW} cached values a token"
        return unsupported(
            spec, "npu_incre_flash_attention", _head_size_rule(spec.head_dim), row, *head_rules(spec)
        )

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, batch: Batch
    ) -> Tensor:
        if not batch:
            return torch.empty_like(query)
        if reason := beyond_limits(batch, key_cache, self.spec.sliding_window):
            self.fall_back(reason)
            return super().__call__(query, key, value, key_cache, value_cache, batch)
        if batch.is_decode:
            return self._decode(query, key_cache, value_cache, batch)
        chunks = []
        for index, length in enumerate(batch.kv_lens):
            rows = slice(batch.query_starts[index], batch.query_starts[index + 1])
            keys, values = key[rows], value[rows]
            if length > len(keys):
                blocks = batch.block_table[index, : -(-length // key_cache.shape[1])]
                keys, values = (
                    x.index_select(0, blocks).flatten(0, 1)[:length] for x in (key_cache, value_cache)
                )
            chunks += self._prefill(query[rows], keys, values)
        return torch.cat(chunks)

    def _decode(self, query: Tensor, key_cache: Tensor, value_cache: Tensor, batch: Batch) -> Tensor:
        result: Tensor = torch_npu.npu_incre_flash_attention(
            query.contiguous().flatten(1)[:, None],
            key_cache.flatten(2),
            value_cache.flatten(2),
            actual_seq_lengths=list(batch.kv_lens),
            block_table=batch.block_table.contiguous(),
            block_size=key_cache.shape[1],
            num_heads=self.spec.heads,
            num_key_value_heads=self.spec.kv_heads,
            scale_value=self.spec.scale,
            input_layout="BSH",
            inner_precise=_HIGH_PRECISION,
        )
        return result.view(query.shape)

    def _prefill(self, query: Tensor, keys: Tensor, values: Tensor) -> list[Tensor]:
        group = self.spec.heads // self.spec.kv_heads
        keys, values = (x[:, :, None].expand(-1, -1, group, -1).flatten(1, 2) for x in (keys, values))
        chunks, stop = [], len(keys) - len(query)
        for chunk in query.split(_QUERIES_PER_CHUNK):
            start, stop = stop, stop + len(chunk)
            mask = torch.ones(len(chunk), stop, dtype=torch.bool, device=query.device).triu_(start + 1)
            chunks.append(_attend(chunk, keys[:stop], values[:stop], mask, self.spec.scale))
        return chunks


class PromptVisionAttention(VisionAttention):
    @classmethod
    def unsupported(cls, spec: VisionAttentionSpec) -> str | None:
        heads = spec.heads <= 256, "at most 256 heads"
        return unsupported(spec, "npu_prompt_flash_attention", _head_size_rule(spec.head_dim), heads)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, lengths: Sequence[int]) -> Tensor:
        if not len(query):
            return torch.empty_like(query)
        if max(lengths) > attention_bounds().max_context:
            self.fall_back(f"an image of more than {attention_bounds().max_context} tokens")
            return super().__call__(query, key, value, lengths)
        runs = zip(*(x.split_with_sizes(list(lengths)) for x in (query, key, value)), strict=True)
        return torch.cat([_attend(q, k, v, None, self.spec.scale) for q, k, v in runs if len(q)])
