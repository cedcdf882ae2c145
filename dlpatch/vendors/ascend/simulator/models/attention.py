"""The fused attention op of A2 and A3 in the TND layout, and the two older ones that 310P has."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from dlpatch.vendors.ascend.simulator.machine import Machine
from dlpatch.vendors.ascend.simulator.models.model import (
    A2_A3,
    HALVES,
    Results,
    model,
    require,
    require_contiguous,
    require_dtype,
    require_indices,
)

_UNBOUNDED = 2147483647
_MASK_SIZE = 2048
_MASK_DTYPES = (torch.bool, torch.int8, torch.uint8)
_ROWS_PER_CHUNK = 512


def _softmax_attention(
    query: Tensor, keys: Tensor, values: Tensor, scale: float, mask: Tensor | None
) -> Tensor:
    """Attends within one sequence of [tokens, heads, size]. mask is [queries, keys], true where hidden."""
    group = query.shape[1] // keys.shape[1]
    keys, values = keys.float().permute(1, 2, 0), values.float().transpose(0, 1)
    chunks = []
    for start in range(0, len(query), _ROWS_PER_CHUNK):
        rows = query[start : start + _ROWS_PER_CHUNK].float().transpose(0, 1)
        scores = (rows.reshape(len(keys), -1, rows.shape[-1]) @ keys * scale).unflatten(1, (group, -1))
        if mask is not None:
            scores.masked_fill_(mask[start : start + _ROWS_PER_CHUNK], -torch.inf)
        chunks.append((scores.softmax(-1).flatten(1, 2) @ values).view(*rows.shape[:2], -1).transpose(0, 1))
    return torch.cat(chunks) if chunks else query.new_empty(0, query.shape[1], values.shape[-1])


def _kv_heads(heads: int, kv_heads: int, largest_group: int = 64) -> int:
    kv_heads = kv_heads or heads
    require(0 < heads <= 256, "num_heads must be at most 256")
    require(
        heads % kv_heads == 0 and heads // kv_heads <= largest_group,
        f"num_heads {heads} must be 1 to {largest_group} times num_key_value_heads {kv_heads}",
    )
    return kv_heads


def _spans(ends: Sequence[int] | None, tokens: int, name: str) -> list[slice]:
    ends = list(ends or ())
    require(0 < len(ends) <= 4096, f"{name} must have 1 to 4096 entries")
    spans = [slice(start, stop) for start, stop in pairwise([0, *ends])]
    require(
        all(span.start <= span.stop for span in spans) and ends[-1] == tokens,
        f"{name} must be cumulative and end at the {tokens} tokens, not {ends[:8]}",
    )
    return spans


def _from_pages(
    pages: Tensor, table: Tensor, lengths: Sequence[int] | None, block_size: int, heads: int
) -> list[Tensor]:
    """Returns each sequence's tokens, out of pages that are [blocks, block_size, heads * size]."""
    lengths = list(lengths or ())
    require(table.dtype is torch.int32 and table.dim() == 2, "block_table must be int32 with two axes")
    require(len(table) == len(lengths), "block_table and the key lengths must have one entry a sequence")
    require(pages.dim() == 3 and pages.shape[1] == block_size, "a cache must be [blocks, block_size, H]")
    require(pages.shape[2] <= 65535 and pages.shape[2] % heads == 0, "H must be heads * size, at most 65535")
    require(min(lengths) > 0, "key lengths must be positive")
    require(max(lengths) <= table.shape[1] * block_size, "block_table is too narrow for the key lengths")
    sequences = []
    for row, length in zip(table, lengths, strict=True):
        blocks = row[: -(-length // block_size)]
        require_indices(blocks, len(pages), "the used entries of block_table")
        tokens = pages[int(blocks[0])] if len(blocks) == 1 else pages.index_select(0, blocks).flatten(0, 1)
        sequences.append(tokens[:length].unflatten(1, (heads, -1)))
    return sequences


def _require_causal_mask(mask: Tensor | None) -> None:
    require(
        mask is not None and mask.dtype in _MASK_DTYPES, "this sparse_mode needs a bool or 8-bit atten_mask"
    )
    assert mask is not None
    require(
        mask.shape[-2:] == (_MASK_SIZE, _MASK_SIZE) and mask.numel() == _MASK_SIZE**2,
        "atten_mask must be 2048 x 2048",
    )
    # A sample of rows, as the whole mask would cost more than most calls.
    rows = torch.arange(0, _MASK_SIZE, 89)
    masked = mask.view(_MASK_SIZE, _MASK_SIZE)[rows] != 0
    require(
        masked.equal(torch.arange(_MASK_SIZE) > rows[:, None]),
        "atten_mask must be 1 exactly above the diagonal",
    )


def _require_sizes(query: Tensor, key: Tensor, value: Tensor, ropes: bool, sparse_mode: int) -> None:
    sizes = query.shape[-1], key.shape[-1], value.shape[-1]
    if not ropes:
        allowed = [(128, 128, 128), (192, 192, 128), (192, 192, 192)]
    elif sizes[0] == 512:
        allowed = [(512, 512, 512)]
        require(key.shape[1] == 1, "a latent of 512 has one key head")
        require(query.shape[1] in (1, 2, 4, 8, 16, 32, 64, 128), "a latent of 512 needs 2**n query heads")
        require(sparse_mode != 2, "a latent of 512 takes sparse_mode 0, 3 or 4")
    else:
        allowed = [(128, 128, 128)]
    require(sizes in allowed, f"the head sizes of query, key and value must be one of {allowed}, not {sizes}")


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
    atten_mask: Tensor | None,
    actual_seq_lengths: list[int] | None,
    actual_seq_lengths_kv: list[int] | None,
    block_table: Tensor | None,
    query_rope: Tensor | None,
    key_rope: Tensor | None,
    num_heads: int,
    scale: float,
    pre_tokens: int,
    next_tokens: int,
    input_layout: str,
    num_key_value_heads: int,
    sparse_mode: int,
    block_size: int,
) -> Results:
    require(input_layout == "TND", f"there is a model of input_layout TND only, not of {input_layout}")
    require_dtype(
        machine.chip, HALVES, query=query, key=key, value=value, query_rope=query_rope, key_rope=key_rope
    )
    require_contiguous(
        query=query, key=key, value=value, query_rope=query_rope, key_rope=key_rope, atten_mask=atten_mask
    )
    require(
        query.dim() == 3 and query.shape[1] == num_heads,
        f"query must be [tokens, num_heads={num_heads}, size]",
    )
    require((query_rope is None) == (key_rope is None), "query_rope and key_rope come together")
    kv_heads = _kv_heads(num_heads, num_key_value_heads, 128 if query.shape[-1] == 512 else 64)
    spans = _spans(actual_seq_lengths, len(query), "actual_seq_lengths")

    def sequences(tensor: Tensor) -> list[Tensor]:
        if block_table is not None:
            require(block_size % 16 == 0 and 0 < block_size <= 1024, "block_size must be 16 * n, up to 1024")
            return _from_pages(tensor, block_table, actual_seq_lengths_kv, block_size, kv_heads)
        require(
            tensor.dim() == 3 and tensor.shape[1] == kv_heads, f"key and value must have {kv_heads} heads"
        )
        return [tensor[span] for span in _spans(actual_seq_lengths_kv, len(tensor), "actual_seq_lengths_kv")]

    keys, values = sequences(key), sequences(value)
    require(len(keys) == len(spans), "there must be as many key lengths as query lengths")
    _require_sizes(query, keys[0], values[0], key_rope is not None, sparse_mode)
    if query_rope is not None and key_rope is not None:
        ropes = sequences(key_rope)
        require(
            query_rope.shape == (*query.shape[:2], 64) and ropes[0].shape[-1] == 64,
            "the rope size must be 64",
        )
        query = torch.cat((query, query_rope), -1)
        keys = [torch.cat(pair, -1) for pair in zip(keys, ropes, strict=True)]

    lengths = [(span.stop - span.start, len(k)) for span, k in zip(spans, keys, strict=True)]
    decode = all(new == 1 for new, _ in lengths)
    if machine.refuses_mixed_batch and len(lengths) > 1:
        require(
            not any(1 < new < total for new, total in lengths),
            "a prefill that reads the cache must run alone",
        )
    if decode:
        require(max(total for _, total in lengths) <= 262144, "decode takes at most 262144 keys")
    elif block_table is not None:
        require(block_size in (128, 256, 384, 512), "a prefill's block_size must be 128 * n, up to 512")
    if decode and key_rope is None:
        sparse_mode, atten_mask = 0, None
    require(sparse_mode in (0, 2, 3, 4), f"there is no model of sparse_mode {sparse_mode}")
    if sparse_mode:
        _require_causal_mask(atten_mask)
    else:
        require(atten_mask is None, "there is no model of a mask with sparse_mode 0")
    results = [
        _softmax_attention(
            query[span], k, v, scale, _sparse_mask(sparse_mode, *sizes, pre_tokens, next_tokens)
        )
        for span, k, v, sizes in zip(spans, keys, values, lengths, strict=True)
    ]
    return [torch.cat(results)]


def _by_head(tensor: Tensor, layout: str, heads: int) -> Tensor:
    """Returns the tensor as [B, S, N, D]."""
    require(layout in ("BSH", "BSND", "BNSD") and tensor.dim() == len(layout), f"a tensor is not {layout}")
    if layout == "BSH":
        require(tensor.shape[2] % heads == 0, f"H must be a multiple of the {heads} heads")
        tensor = tensor.unflatten(2, (heads, -1))
    elif layout == "BNSD":
        tensor = tensor.transpose(1, 2)
    require(tensor.shape[2] == heads, f"a tensor has {tensor.shape[2]} heads, not {heads}")
    require(tensor.shape[3] <= 512 and tensor.shape[3] % 16 == 0, "the head size must be 16 * n, up to 512")
    return tensor


def _as_layout(sequences: list[Tensor], layout: str) -> Tensor:
    stacked = torch.stack(sequences)
    return {"BSH": stacked.flatten(2), "BSND": stacked, "BNSD": stacked.transpose(1, 2)}[layout]


@model(("A2", "310P"))
def npu_incre_flash_attention(
    machine: Machine,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    actual_seq_lengths: list[int] | None,
    block_table: Tensor | None,
    num_heads: int,
    scale_value: float,
    input_layout: str,
    num_key_value_heads: int,
    block_size: int,
    inner_precise: int,
) -> Results:
    require_dtype(machine.chip, HALVES, query=query, key=key, value=value)
    require_contiguous(query=query, key=key, value=value)
    kv_heads = _kv_heads(num_heads, num_key_value_heads)
    queries = _by_head(query, input_layout, num_heads)
    require(queries.shape[1] == 1, "each sequence must have one query")
    if block_table is None:
        lengths = list(actual_seq_lengths or [_UNBOUNDED])
        lengths *= len(queries) if len(lengths) == 1 else 1
        keys, values = (
            [row[:length] for row, length in zip(_by_head(x, input_layout, kv_heads), lengths, strict=True)]
            for x in (key, value)
        )
    else:
        require(block_size > 0 and block_size % 16 == 0, "block_size must be a multiple of 16")
        keys, values = (
            _from_pages(x, block_table, actual_seq_lengths, block_size, kv_heads) for x in (key, value)
        )
    most, longest = (256, 65536) if machine.chip == "310P" else (65535, 262144)
    require(len(queries) == len(keys) <= most, f"query and key must have the same sequences, at most {most}")
    require(max(map(len, keys)) <= longest, f"a sequence has at most {longest} keys")
    require(keys[0].shape[-1] == queries.shape[-1], "query and key must have one head size")
    results = [
        _softmax_attention(*each, scale_value, None) for each in zip(queries, keys, values, strict=True)
    ]
    return [_as_layout(results, input_layout)]


@model(("A2", "A3", "310P"))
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
    require_dtype(machine.chip, HALVES, query=query, key=key, value=value)
    require_contiguous(query=query, key=key, value=value, atten_mask=atten_mask)
    kv_heads = _kv_heads(num_heads, num_key_value_heads)
    queries = _by_head(query, input_layout, num_heads)
    keys, values = (_by_head(x, input_layout, kv_heads) for x in (key, value))
    require(
        key.shape == value.shape and len(keys) == len(queries),
        "key and value must match each other and query",
    )
    if machine.chip == "310P":
        require(num_key_value_heads == 0, "num_key_value_heads must be 0")
        require(
            pre_tokens == _UNBOUNDED and next_tokens in (0, _UNBOUNDED),
            "the band must be unbounded or causal",
        )
        require(len(queries) <= 128 and keys.shape[1] <= 65535, "at most 128 sequences of 65535 tokens")
    mask = None
    if atten_mask is not None:
        shape = queries.shape[1], keys.shape[1]
        require(atten_mask.dtype in _MASK_DTYPES, "atten_mask must be bool or 8-bit")
        require(
            atten_mask.shape[-2:] == shape and atten_mask.numel() == shape[0] * shape[1],
            f"atten_mask must be {shape}",
        )
        ahead = torch.arange(shape[1]) - torch.arange(shape[0])[:, None]
        mask = (atten_mask.view(shape) != 0) | (ahead > next_tokens) | (-ahead > pre_tokens)
    results = [
        _softmax_attention(*each, scale_value, mask) for each in zip(queries, keys, values, strict=True)
    ]
    return [_as_layout(results, input_layout)]
