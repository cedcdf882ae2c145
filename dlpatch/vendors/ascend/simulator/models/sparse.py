"""The indexer, and attention over the positions that it chose."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from dlpatch.vendors.ascend.simulator.machine import Machine
from dlpatch.vendors.ascend.simulator.models.model import (
    A2_A3,
    Results,
    model,
    require,
    require_contiguous,
    require_indices,
)

_QUERIES_AT_ONCE = 16


def _queries(
    query: Tensor, layout: str, query_lens: Tensor, kv_lens: Tensor, mode: int
) -> Iterator[tuple[int, range, int, list[int]]]:
    """Yields each sequence's number, its queries, its keys' length, and how many keys each query sees."""
    given = query_lens.tolist()
    if layout == "TND":
        require(given[-1] == len(query), "the lengths of the queries must be cumulative, and end at the last")
        ranges = list(map(range, [0, *given], given))
    else:
        require(set(given) == {query.shape[1]}, "there is no model of padded queries")
        ranges = [range(index * n, (index + 1) * n) for index, n in enumerate(given)]
    for index, (own, total) in enumerate(zip(ranges, kv_lens.tolist(), strict=True)):
        require(0 < len(own) <= total, "there is a model of 1 to as many queries as keys only")
        yield index, own, total, list(range(total - len(own) + 1, total + 1)) if mode else [total] * len(own)


def _read(keys: Tensor, table: Tensor | None, sequence: int, positions: Tensor) -> Tensor:
    if table is None:
        return keys[sequence, positions, 0]
    require_indices(positions, table.shape[1] * keys.shape[1], "the positions that are read")
    blocks = table[sequence, positions // keys.shape[1]]
    require_indices(blocks, len(keys), "the used entries of block_table")
    return keys[blocks, positions % keys.shape[1], 0]


def _best(
    query: Tensor,
    sequences: Iterator[tuple[int, range, int, list[int]]],
    scorer: Callable[[int, Tensor], Callable[[range], Tensor]],
    sparse_count: int,
) -> Results:
    """`scorer(sequence, positions)` returns a function that scores those positions for some tokens."""
    chosen = torch.full((query.shape[:-2].numel(), sparse_count), -1, dtype=torch.int32)
    for sequence, own, total, seen in sequences:
        score = scorer(sequence, torch.arange(total))
        for first in range(0, len(own), _QUERIES_AT_ONCE):
            part = own[first : first + _QUERIES_AT_ONCE]
            for token, count, scores in zip(part, seen[first:], score(part), strict=False):
                chosen[token, :count] = scores[:count].argsort(descending=True, stable=True)[:sparse_count]
    return [chosen.view(*query.shape[:-2], 1, sparse_count)]


def _attend(
    query: Tensor,
    sparse_indices: Tensor,
    sequences: Iterator[tuple[int, range, int, list[int]]],
    read: Callable[[int, Tensor], tuple[Tensor, Tensor]],
    scale: float,
    width: int,
) -> Results:
    """The kernel reads no more indices than a query has keys, and none after the first -1."""
    rows, indices = query.flatten(0, -3).float(), sparse_indices.flatten(0, -2)
    result = torch.zeros(*rows.shape[:2], width, dtype=torch.float32)
    for sequence, own, _, seen in sequences:
        for token, count in zip(own, seen, strict=True):
            given = indices[token, :count].long()
            keys, values = read(sequence, given[((given == -1).cumsum(0) == 0) & (given < count)])
            result[token] = (rows[token] @ keys.float().T * scale).softmax(-1) @ values.float()
    return [result.view(*query.shape[:-1], width)]


@model(A2_A3)
def npu_lightning_indexer(
    machine: Machine,
    query: Tensor,
    key: Tensor,
    weights: Tensor,
    *,
    actual_seq_lengths_query: Tensor,
    actual_seq_lengths_key: Tensor,
    block_table: Tensor,
    layout_query: str,
    layout_key: str,
    sparse_count: int,
    sparse_mode: int,
) -> Results:
    require_contiguous(query=query, key=key, weights=weights, block_table=block_table)
    rows, shares = query.flatten(0, -3), weights.flatten(0, -2)

    def scorer(sequence: int, positions: Tensor) -> Callable[[range], Tensor]:
        keys = _read(key, block_table, sequence, positions).float()

        def score(part: range) -> Tensor:
            # op-plugin's test wants its own order of near ties, and so its own order of this sum.
            by_head = (rows[part].float().transpose(0, 1) @ keys.T).relu() * shares[part].float().T[..., None]
            return by_head.sum(0)

        return score

    sequences = _queries(query, layout_query, actual_seq_lengths_query, actual_seq_lengths_key, sparse_mode)
    return _best(query, sequences, scorer, sparse_count)


@model(A2_A3)
def npu_quant_lightning_indexer(
    machine: Machine,
    query: Tensor,
    key: Tensor,
    weights: Tensor,
    query_dequant_scale: Tensor,
    key_dequant_scale: Tensor,
    query_quant_mode: int,
    key_quant_mode: int,
    *,
    actual_seq_lengths_query: Tensor,
    actual_seq_lengths_key: Tensor,
    block_table: Tensor,
    layout_query: str,
    layout_key: str,
    sparse_count: int,
    sparse_mode: int,
) -> Results:
    """The kernel holds the heads' scaled weights in float16, and the integer products over 1024 too."""
    require_contiguous(query=query, key=key, weights=weights, block_table=block_table)
    require_contiguous(query_dequant_scale=query_dequant_scale, key_dequant_scale=key_dequant_scale)
    rows, shares = query.flatten(0, -3), (weights * query_dequant_scale).flatten(0, -2).float()

    def scorer(sequence: int, positions: Tensor) -> Callable[[range], Tensor]:
        keys, scales = (_read(x, block_table, sequence, positions).float() for x in (key, key_dequant_scale))

        def score(part: range) -> Tensor:
            products = ((rows[part].float() @ keys.T).relu() / 1024).half().float()
            return (shares[part][:, None] @ products)[:, 0] * scales

        return score

    sequences = _queries(query, layout_query, actual_seq_lengths_query, actual_seq_lengths_key, sparse_mode)
    return _best(query, sequences, scorer, sparse_count)


@model(A2_A3)
def npu_sparse_flash_attention(
    machine: Machine,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sparse_indices: Tensor,
    scale_value: float,
    *,
    block_table: Tensor | None,
    actual_seq_lengths_query: Tensor,
    actual_seq_lengths_kv: Tensor,
    query_rope: Tensor,
    key_rope: Tensor,
    layout_query: str,
    layout_kv: str,
    sparse_mode: int,
    attention_mode: int,
) -> Results:
    require_contiguous(
        query=query, key=key, sparse_indices=sparse_indices, query_rope=query_rope, key_rope=key_rope
    )

    def read(sequence: int, positions: Tensor) -> tuple[Tensor, Tensor]:
        keys, ropes, values = (_read(x, block_table, sequence, positions) for x in (key, key_rope, value))
        return torch.cat((keys, ropes), -1), values

    sequences = _queries(query, layout_query, actual_seq_lengths_query, actual_seq_lengths_kv, sparse_mode)
    whole = torch.cat((query, query_rope), -1)
    return _attend(whole, sparse_indices, sequences, read, scale_value, query.shape[-1])


@model(A2_A3)
def npu_kv_quant_sparse_flash_attention(
    machine: Machine,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sparse_indices: Tensor,
    scale_value: float,
    key_quant_mode: int,
    value_quant_mode: int,
    *,
    block_table: Tensor | None,
    actual_seq_lengths_query: Tensor,
    actual_seq_lengths_kv: Tensor,
    layout_query: str,
    layout_kv: str,
    sparse_mode: int,
    attention_mode: int,
    quant_scale_repo_mode: int,
    tile_size: int,
    rope_head_dim: int,
) -> Results:
    """A key is its int8 latent, its rope and a float32 scale for each tile. The latent is the value too."""
    require_contiguous(query=query, key=key, sparse_indices=sparse_indices)
    width = query.shape[-1] - rope_head_dim

    def read(sequence: int, positions: Tensor) -> tuple[Tensor, Tensor]:
        stored = _read(key, block_table, sequence, positions)
        levels, ropes, scales = stored.tensor_split([width, width + 2 * rope_head_dim], 1)
        latents = (levels * scales.view(torch.float32).repeat_interleave(tile_size, 1)).to(query.dtype)
        return torch.cat((latents, ropes.view(query.dtype)), -1), latents

    sequences = _queries(query, layout_query, actual_seq_lengths_query, actual_seq_lengths_kv, sparse_mode)
    return _attend(query, sparse_indices, sequences, read, scale_value, width)
