"""Attention on 310P, which has one op for paged decode and another for unpaged prompts."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch_npu
from torch import Tensor
from torch.nn.functional import pad

from dlpatch.kernels.batch import Batch
from dlpatch.kernels.ops.attention import AttentionSpec, PagedAttention, VisionAttention, VisionAttentionSpec
from dlpatch.kernels.transfer import upload
from dlpatch.vendors.ascend.kernels.attention_steps import (
    aligned,
    beyond_limits,
    equal_runs,
    head_rules,
    joined,
    padded_heads,
    size_rule,
    visible_blocks,
    window_of,
)
from dlpatch.vendors.ascend.kernels.support import attention_bounds, unsupported

__all__ = ["PromptVisionAttention", "SplitPagedAttention"]

_UNBOUNDED = 2147483647
_HIGH_PRECISION = 0
_MAX_GROUP = 32
_MAX_GROUPED_SIZE = 128
_MAX_PROMPTS = 128
#: Queries are padded to a multiple of this, which is the op's tile.
_TILE = 128
#: A mask is square and as large as the scores, so it serves only this many first tokens of a sequence.
_MAX_MASKED = 2048
#: Their product sinks a hidden key's score, and fits float16.
_MARK, _SINK = 128.0, -256.0


def _attend(query: Tensor, key: Tensor, value: Tensor, scale: float, mask: Tensor | None = None) -> Tensor:
    """Attends within each of [sequences, tokens, heads, size]. A mask must be causal, or hide more."""
    result: Tensor = torch_npu.npu_prompt_flash_attention(
        query.contiguous(),
        key.contiguous(),
        value.contiguous(),
        atten_mask=mask,
        num_heads=query.shape[2],
        num_key_value_heads=key.shape[2],
        scale_value=scale,
        pre_tokens=_UNBOUNDED,
        next_tokens=_UNBOUNDED if mask is None else 0,
        input_layout="BSND",
    )
    return result


def _hidden(queries: int, keys: int, history: int, window: int | None, device: torch.device) -> Tensor:
    """Returns [queries, keys], true where hidden, for queries that follow `history` keys."""
    ones = torch.ones(queries, keys, dtype=torch.bool, device=device)
    return ones.triu(history + 1) | ones.tril(history - window) if window else ones.triu_(history + 1)


def _pad_tokens(x: Tensor, before: int, size: int) -> Tensor:
    return pad(x, (0, 0, 0, 0, before, size - before - len(x)))[None]


def _with_mask(query: Tensor, keys: Tensor, values: Tensor, scale: float, window: int | None) -> Tensor:
    """Attends in a square, with empty queries for the history and padding at the end."""
    history, size = len(keys) - len(query), -(-len(keys) // _TILE) * _TILE
    padded = _pad_tokens(query, history, size), _pad_tokens(keys, 0, size), _pad_tokens(values, 0, size)
    mask = _hidden(size, size, 0, window, query.device)
    return _attend(*padded, scale, mask)[0, history : len(keys)]


def _without_mask(query: Tensor, keys: Tensor, values: Tensor, scale: float, window: int | None) -> Tensor:
    """Attends a tile of queries at a time, with the mask inside the product.

    The op takes fewer queries than keys only without a mask. So each head grows by a column for each query of
    the tile. A query marks its own column, and a key sinks the columns of the queries that may not see it.
    """
    size, stop = query.shape[2], len(keys) - len(query)
    keys, values = pad(keys, (0, _TILE)), pad(values, (0, _TILE))
    marks = (torch.eye(_TILE, dtype=query.dtype, device=query.device) * _MARK)[None, :, None]
    marks = marks.expand(-1, -1, query.shape[1], -1)
    results = []
    for tile in query.split(_TILE):
        start, stop = stop, stop + len(tile)
        seen = slice(max(0, start - window + 1) if window else 0, stop)
        hidden = _hidden(_TILE, stop - seen.start, start - seen.start, window, query.device)
        keys[seen, :, size:] = (hidden.T.to(keys.dtype) * _SINK)[:, None]
        marked = torch.cat((_pad_tokens(tile, 0, _TILE), marks), -1)
        results.append(_attend(marked, keys[None, seen], values[None, seen], scale)[0, : len(tile), :, :size])
    return torch.cat(results)


def _decode_table(
    batch: Batch, sequences: slice, window: int | None, block_size: int
) -> tuple[Tensor, list[int], Tensor | None]:
    """Returns the table of the visible blocks alone, the lengths within it, and the window's mask.

    The op takes the table's width for the context, and has no window of its own.
    """
    table, totals = batch.block_table[sequences], batch.kv_lens[sequences]
    columns = [visible_blocks(1, total, window, block_size) for total in totals]
    width = max(each.stop - each.start for each in columns)
    lengths = [total - each.start * block_size for total, each in zip(totals, columns, strict=True)]
    if not window:
        return table[:, :width].contiguous(), lengths, None
    places = [min(each.start + offset, each.stop - 1) for each in columns for offset in range(width)]
    table = table.gather(1, upload(places, table.device, torch.int64).view(-1, width))
    first_seen = upload([length - window for length in lengths], table.device, torch.int32)
    positions = torch.arange(width * block_size, dtype=torch.int32, device=table.device)
    return table, lengths, (positions < first_seen[:, None])[:, None]


class SplitPagedAttention(PagedAttention):
    @classmethod
    def unsupported(cls, spec: AttentionSpec) -> str | None:
        grouped = (
            spec.heads == spec.kv_heads or spec.head_dim <= _MAX_GROUPED_SIZE,
            f"grouped heads up to a size of {_MAX_GROUPED_SIZE}, not {spec.head_dim}",
        )
        return unsupported(spec, "npu_incre_flash_attention", *head_rules(spec, _MAX_GROUP), grouped)

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, batch: Batch
    ) -> Tensor:
        if not batch:
            return torch.empty_like(query)
        if reason := beyond_limits(batch, key_cache):
            self.fall_back(reason)
            return super().__call__(query, key, value, key_cache, value_cache, batch)
        block_size, caches = key_cache.shape[1], (key_cache, value_cache)
        window, results = window_of(self.spec, batch, block_size), []
        for sequences, tokens in equal_runs(batch.query_lens, attention_bounds().max_sequences):
            if batch.query_lens[sequences.start] == 1:
                name = "decode table", sequences.start, window
                if name not in batch.memo:
                    batch.memo[name] = _decode_table(batch, sequences, window, block_size)
                results.append(self._decode(query[tokens], *caches, *batch.memo[name]))
                continue
            for index in range(sequences.start, sequences.stop):
                rows, total = slice(*batch.query_starts[index : index + 2]), batch.kv_lens[index]
                keys, values = key[rows], value[rows]
                if total > len(keys):
                    columns = visible_blocks(len(keys), total, window, block_size)
                    blocks, count = batch.block_table[index, columns], total - columns.start * block_size
                    keys, values = (x.index_select(0, blocks).flatten(0, 1)[:count] for x in caches)
                results += self._prefill(query[rows], keys, values, window)
        return joined(results).contiguous()

    def _decode(
        self,
        query: Tensor,
        keys: Tensor,
        values: Tensor,
        table: Tensor,
        lengths: list[int],
        mask: Tensor | None,
    ) -> Tensor:
        result: Tensor = torch_npu.npu_incre_flash_attention(
            query.contiguous().flatten(1)[:, None],
            keys.flatten(2),
            values.flatten(2),
            atten_mask=mask,
            actual_seq_lengths=lengths,
            block_table=table,
            block_size=keys.shape[1],
            num_heads=self.spec.heads,
            num_key_value_heads=self.spec.kv_heads,
            scale_value=self.spec.scale,
            input_layout="BSH",
            inner_precise=_HIGH_PRECISION,
        )
        return result.view(query.shape)

    def _prefill(self, query: Tensor, keys: Tensor, values: Tensor, window: int | None) -> list[Tensor]:
        history, scale, results = len(keys) - len(query), self.spec.scale, []
        masked = max(0, _MAX_MASKED - history)
        if masked:
            results.append(
                _with_mask(query[:masked], keys[:_MAX_MASKED], values[:_MAX_MASKED], scale, window)
            )
        if masked < len(query):
            results.append(_without_mask(query[masked:], keys, values, scale, window))
        return results


class PromptVisionAttention(VisionAttention):
    @classmethod
    def unsupported(cls, spec: VisionAttentionSpec) -> str | None:
        return unsupported(spec, "npu_prompt_flash_attention", size_rule(spec.heads, aligned(spec.head_dim)))

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, lengths: Sequence[int]) -> Tensor:
        if not len(query):
            return torch.empty_like(query)
        if max(lengths) > attention_bounds().max_context:
            self.fall_back(f"an image of more than {attention_bounds().max_context} tokens")
            return super().__call__(query, key, value, lengths)
        size, results = self.spec.head_dim, []
        padded = padded_heads(aligned(size), query, key, value)
        for runs, tokens in equal_runs(lengths, _MAX_PROMPTS):
            q, k, v = (x[tokens].unflatten(0, (-1, lengths[runs.start])) for x in padded)
            results.append(_attend(q, k, v, self.spec.scale).flatten(0, 1))
        return joined(results)[..., :size].contiguous()
