"""What the attention ops compute. The rules have already judged the shapes of a call."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from dlpatch.vendors.ascend.simulator.machine import Machine
from dlpatch.vendors.ascend.simulator.models import layers
from dlpatch.vendors.ascend.simulator.models.model import (
    A2_A3,
    EVERY_CHIP,
    Results,
    model,
    require,
    require_contiguous,
    require_indices,
)

_MASK_SIZE = 2048
_UNBOUNDED = 2147483647
_ROWS_PER_CHUNK = 512
#: With an int8 query, the softmax's weights are rounded to int8 as well, with a scale for this many keys.
_KEYS_PER_TILE = 512


def _softmax_attention(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    scale: float,
    mask: Tensor | None,
    bias: Tensor | None = None,
    log_sums: list[Tensor] | None = None,
) -> Tensor:
    """Attends within one sequence of [tokens, heads, size]. mask is [queries, keys], true where hidden.

    bias is [heads, queries, keys]. `log_sums` gains the logarithm of each softmax's sum, [queries, heads].
    """
    group = query.shape[1] // keys.shape[1]
    keys, values = keys.float().permute(1, 2, 0), values.float().transpose(0, 1)
    chunks = []
    for start in range(0, len(query), _ROWS_PER_CHUNK):
        rows = query[start : start + _ROWS_PER_CHUNK].float().transpose(0, 1)
        scores = (rows.reshape(len(keys), -1, rows.shape[-1]) @ keys * scale).unflatten(1, (group, -1))
        if bias is not None:
            scores += bias[:, start : start + _ROWS_PER_CHUNK].unflatten(0, (-1, group))
        if mask is not None:
            scores.masked_fill_(mask[start : start + _ROWS_PER_CHUNK], -torch.inf)
        if log_sums is not None:
            log_sums.append(scores.logsumexp(-1).flatten(0, 1).T)
        chunks.append((scores.softmax(-1).flatten(1, 2) @ values).view(*rows.shape[:2], -1).transpose(0, 1))
    return torch.cat(chunks) if chunks else query.new_empty(0, query.shape[1], values.shape[-1])


def _sequences(tensor: Tensor, layout: str, heads: int, lengths: Sequence[int] | None) -> list[Tensor]:
    """Returns each sequence as [tokens, heads, size]."""
    if layout == "TND":
        return [tensor[start:stop] for start, stop in pairwise([0, *(lengths or ())])]
    if layout != "BSND":
        tensor = tensor.unflatten(2, (heads, -1)) if layout == "BSH" else tensor.transpose(1, 2)
    each = list(lengths or [tensor.shape[1]])
    return [row[: each[index % len(each)]] for index, row in enumerate(tensor)]


def _as_layout(sequences: list[Tensor], layout: str) -> Tensor:
    if layout == "TND":
        return torch.cat(sequences)
    stacked = torch.stack(sequences)
    return {"BSH": stacked.flatten(2), "BSND": stacked, "BNSD": stacked.transpose(1, 2)}[layout]


def _from_pages(pages: Tensor, row: Tensor, start: int, stop: int, heads: int) -> Tensor:
    """Returns those tokens of one sequence, out of pages that are [blocks, block_size, heads * size]."""
    require(stop > 0, "key lengths must be positive")
    block_size = pages.shape[1]
    blocks = row[start // block_size : -(-stop // block_size)]
    require_indices(blocks, len(pages), "the used entries of block_table")
    tokens = pages[int(blocks[0])] if len(blocks) == 1 else pages.index_select(0, blocks).flatten(0, 1)
    return tokens[start % block_size :][: stop - start].view(stop - start, heads, -1)


def _keys(
    tensor: Tensor,
    layout: str,
    heads: int,
    lengths: Sequence[int] | None,
    table: Tensor | None,
    starts: Sequence[int] | None = None,
) -> list[Tensor]:
    """Returns each sequence's keys or values. A paged one begins at its entry in `starts`."""
    if table is None:
        return _sequences(tensor, layout, heads, lengths)
    require(lengths and len(lengths) == len(table), "there is a model of one key length a sequence only")
    bounds = zip(table, starts or [0] * len(table), lengths or (), strict=True)
    return [_from_pages(tensor, row, start, stop, heads) for row, start, stop in bounds]


def _require_causal_mask(mask: Tensor) -> None:
    # A sample of rows, as the whole mask would cost more than most calls.
    rows = torch.arange(0, _MASK_SIZE, 89)
    masked = mask.view(_MASK_SIZE, _MASK_SIZE)[rows] != 0
    require(
        masked.equal(torch.arange(_MASK_SIZE) > rows[:, None]),
        "atten_mask must be 1 exactly above the diagonal",
    )


def _sparse_mask(sparse_mode: int, queries: int, keys: int, before: int, after: int) -> Tensor | None:
    if sparse_mode == 0:
        return None
    diagonal = torch.arange(queries)[:, None] + (0 if sparse_mode == 2 else keys - queries)
    ahead = torch.arange(keys) - diagonal
    return (ahead > after) | (-ahead > before) if sparse_mode == 4 else ahead > 0


@model(A2_A3, overloads=("", "out"))
def npu_fused_infer_attention_score(
    machine: Machine,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    pse_shift: Tensor | None = None,
    atten_mask: Tensor | None,
    actual_seq_lengths: list[int] | None,
    actual_seq_lengths_kv: list[int] | None,
    block_table: Tensor | None,
    query_rope: Tensor | None,
    key_rope: Tensor | None,
    key_antiquant_scale: Tensor | None = None,
    value_antiquant_scale: Tensor | None = None,
    num_heads: int,
    scale: float,
    pre_tokens: int,
    next_tokens: int,
    input_layout: str,
    num_key_value_heads: int,
    sparse_mode: int,
    block_size: int,
    softmax_lse_flag: bool,
) -> Results:
    require_contiguous(
        query=query, key=key, value=value, query_rope=query_rope, key_rope=key_rope, atten_mask=atten_mask
    )
    require(sparse_mode in (0, 2, 3, 4), f"there is no model of sparse_mode {sparse_mode}")
    own_mask = None if sparse_mode else atten_mask
    if own_mask is not None:
        is_whole = own_mask.dim() > 2 and min(pre_tokens, next_tokens) == _UNBOUNDED
        require(is_whole, "with sparse_mode 0, there is a model of a mask for each sequence and no band only")
    elif atten_mask is not None:
        _require_causal_mask(atten_mask)
    queries = _sequences(query, input_layout, num_heads, actual_seq_lengths)
    size, starts = queries[0].shape[-1], None
    if block_table is not None:
        lengths = list(zip(map(len, queries), actual_seq_lengths_kv or (), strict=False))
        if machine.refuses_mixed_batch and len(lengths) > 1 and key_rope is None:
            require(
                not any(1 < new < total for new, total in lengths),
                "a prefill that reads the cache must run alone",
            )
        # The decode tiling takes pre_tokens for the size of a window. The one that replaces it does not,
        # and neither does it with an int8 cache.
        is_decode_tiling = machine.card.cann < ((8, 5) if size in (64, 128) else (9, 0))
        is_decode_tiling &= key.dtype is not torch.int8
        if sparse_mode == 4:
            starts = [max(0, total - new - pre_tokens) for new, total in lengths]
        elif input_layout == "BSH" and query.shape[1] == 1 and is_decode_tiling and pre_tokens > 0:
            starts = [max(0, total - pre_tokens) for _, total in lengths]

    def cached(tensor: Tensor, step: Tensor | None = None) -> list[Tensor]:
        heads = num_key_value_heads or num_heads
        found = _keys(tensor, input_layout, heads, actual_seq_lengths_kv, block_table, starts)
        return found if step is None else [x * step.float().view(-1, min(size, step.numel())) for x in found]

    def mask(index: int, new: int, total: int) -> Tensor | None:
        if own_mask is None:
            return _sparse_mask(sparse_mode, new, total, pre_tokens, next_tokens)
        return own_mask[index].view(new, -1)[:, :total] != 0

    def bias(index: int, new: int, total: int) -> Tensor | None:
        return None if pse_shift is None else pse_shift[index % len(pse_shift), :, :new, :total].float()

    keys, values = cached(key, key_antiquant_scale), cached(value, value_antiquant_scale)
    if query_rope is not None and key_rope is not None:
        ropes = _sequences(query_rope, input_layout, num_heads, actual_seq_lengths)
        queries = [torch.cat(pair, -1) for pair in zip(queries, ropes, strict=True)]
        keys = [torch.cat(pair, -1) for pair in zip(keys, cached(key_rope), strict=True)]
    log_sums: list[Tensor] | None = [] if softmax_lse_flag else None
    results = [
        _softmax_attention(q, k, v, scale, mask(index, len(q), len(k)), bias(index, len(q), len(k)), log_sums)
        for index, (q, k, v) in enumerate(zip(queries, keys, values, strict=True))
    ]
    if log_sums is None:
        return [_as_layout(results, input_layout)]
    by_sequence = torch.cat(log_sums)[..., None].split([len(q) for q in queries])
    return _as_layout(results, input_layout), _as_layout(
        list(by_sequence), "TND" if input_layout == "TND" else "BNSD"
    )


@model(A2_A3, overloads=("", "out"))
def npu_fused_infer_attention_score_v2(
    machine: Machine,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    query_rope: Tensor,
    key_rope: Tensor,
    actual_seq_kvlen: list[int],
    block_table: Tensor,
    dequant_scale_query: Tensor,
    dequant_scale_key: Tensor,
    dequant_scale_value: Tensor,
    num_query_heads: int,
    num_key_value_heads: int,
    softmax_scale: float,
    input_layout: str,
    block_size: int,
    query_quant_mode: int,
    atten_mask: Tensor | None,
    actual_seq_qlen: list[int] | None,
    learnable_sink: Tensor | None,
    pre_tokens: int,
    next_tokens: int,
    sparse_mode: int,
) -> Results:
    """Attention with sinks, or latent decode in integers."""
    if query.dtype is not torch.int8:
        require(
            learnable_sink is not None and dequant_scale_key is None,
            "there is a model of 16 bits with sinks only",
        )
        assert learnable_sink is not None
        result, log_sums = npu_fused_infer_attention_score.compute(
            *(machine, query, key, value),
            atten_mask=atten_mask,
            actual_seq_lengths=actual_seq_qlen,
            actual_seq_lengths_kv=actual_seq_kvlen,
            block_table=block_table,
            query_rope=query_rope,
            key_rope=key_rope,
            num_heads=num_query_heads,
            scale=softmax_scale,
            pre_tokens=pre_tokens,
            next_tokens=next_tokens,
            input_layout=input_layout,
            num_key_value_heads=num_key_value_heads,
            sparse_mode=sparse_mode,
            block_size=block_size,
            softmax_lse_flag=True,
        )
        assert result is not None and log_sums is not None
        return [result * (log_sums - log_sums.logaddexp(learnable_sink.float()[:, None])).exp()]
    require_contiguous(query=query, key=key, value=value, query_rope=query_rope, key_rope=key_rope)
    results = []
    for index, (row, total) in enumerate(zip(block_table, actual_seq_kvlen, strict=True)):
        blocks = row[: -(-total // block_size)]
        require_indices(blocks, len(key), "the used entries of block_table")
        keys, values, ropes = (
            x[blocks, 0].transpose(1, 2).flatten(2).flatten(0, 1)[:total].float()
            for x in (key, value, key_rope)
        )
        # The rope's product is added before the integers' scales are applied.
        scores = query[index, 0].float() @ keys.T + query_rope[index, 0].float() @ ropes.T
        scores *= dequant_scale_query[index, 0, :, None] * dequant_scale_key * softmax_scale
        rounded = []
        for weights in scores.softmax(-1).split(_KEYS_PER_TILE, -1):
            step = weights.amax(-1, keepdim=True) / 127
            rounded.append((weights / step).nan_to_num().round() * step)
        results.append(torch.cat(rounded, -1) @ values * dequant_scale_value)
    return [torch.stack(results)[:, None]]


@model(EVERY_CHIP)
def npu_incre_flash_attention(
    machine: Machine,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    atten_mask: Tensor | None,
    actual_seq_lengths: list[int] | None,
    block_table: Tensor | None,
    num_heads: int,
    scale_value: float,
    input_layout: str,
    num_key_value_heads: int,
    block_size: int,
    inner_precise: int,
) -> Results:
    require_contiguous(query=query, key=key, value=value, atten_mask=atten_mask)
    kv_heads = num_key_value_heads or num_heads
    keys, values = (_keys(x, input_layout, kv_heads, actual_seq_lengths, block_table) for x in (key, value))
    results = []
    for index, row in enumerate(_sequences(query, input_layout, num_heads, None)):
        mask = None if atten_mask is None else atten_mask[index].view(1, -1)[:, : len(keys[index])] != 0
        results.append(_softmax_attention(row, keys[index], values[index], scale_value, mask))
    return [_as_layout(results, input_layout)]


@model(EVERY_CHIP)
def npu_prompt_flash_attention(
    machine: Machine,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    atten_mask: Tensor | None,
    num_heads: int,
    scale_value: float,
    pre_tokens: int,
    next_tokens: int,
    input_layout: str,
    num_key_value_heads: int,
) -> Results:
    require_contiguous(query=query, key=key, value=value, atten_mask=atten_mask)
    queries = _sequences(query, input_layout, num_heads, None)
    keys, values = (_sequences(x, input_layout, num_key_value_heads or num_heads, None) for x in (key, value))
    mask = None
    if atten_mask is not None:
        shape = len(queries[0]), len(keys[0])
        require(atten_mask.numel() == shape[0] * shape[1], f"there is a model of one mask of {shape} only")
        ahead = torch.arange(shape[1]) - torch.arange(shape[0])[:, None]
        mask = (atten_mask.view(shape) != 0) | (ahead > next_tokens) | (-ahead > pre_tokens)
    results = [
        _softmax_attention(*each, scale_value, mask) for each in zip(queries, keys, values, strict=True)
    ]
    return [_as_layout(results, input_layout)]


@model(EVERY_CHIP)
def npu_scatter_nd_update(machine: Machine, input: Tensor, indices: Tensor, updates: Tensor) -> Results:
    """The cache's scatter, on a copy. op-plugin tests only this form."""
    copy = input.clone()
    layers.npu_scatter_nd_update_.compute(machine, copy, indices, updates)
    return [copy]
