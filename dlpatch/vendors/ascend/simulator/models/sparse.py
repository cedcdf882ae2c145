"""The indexer, and attention over the positions that it chose."""

from __future__ import annotations

from collections.abc import Iterator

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
        return keys[sequence, positions, 0].float()
    require_indices(positions, table.shape[1] * keys.shape[1], "the positions that are read")
    blocks = table[sequence, positions // keys.shape[1]]
    require_indices(blocks, len(keys), "the used entries of block_table")
    return keys[blocks, positions % keys.shape[1], 0].float()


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
    chosen = torch.full((len(rows), sparse_count), -1, dtype=torch.int32)
    lengths = actual_seq_lengths_query, actual_seq_lengths_key
    for sequence, own, total, seen in _queries(query, layout_query, *lengths, sparse_mode):
        keys = _read(key, block_table, sequence, torch.arange(total))
        for first in range(0, len(own), _QUERIES_AT_ONCE):
            part = own[first : first + _QUERIES_AT_ONCE]
            by_head = (rows[part].float().transpose(0, 1) @ keys.T).relu() * shares[part].float().T[..., None]
            for token, count, scores in zip(part, seen[first:], by_head.sum(0), strict=False):
                chosen[token, :count] = scores[:count].argsort(descending=True, stable=True)[:sparse_count]
    return [chosen.view(*query.shape[:-2], 1, sparse_count)]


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
    """The kernel reads no more indices than a query has keys, and none after the first -1."""
    require_contiguous(
        query=query, key=key, sparse_indices=sparse_indices, query_rope=query_rope, key_rope=key_rope
    )
    rows, indices = torch.cat((query, query_rope), -1).flatten(0, -3).float(), sparse_indices.flatten(0, -2)
    result = torch.zeros(len(rows), *query.shape[-2:], dtype=torch.float32)
    lengths = actual_seq_lengths_query, actual_seq_lengths_kv
    for sequence, own, _, seen in _queries(query, layout_query, *lengths, sparse_mode):
        for token, count in zip(own, seen, strict=True):
            given = indices[token, :count].long()
            positions = given[((given == -1).cumsum(0) == 0) & (given < count)]

            keys, ropes, values = (_read(x, block_table, sequence, positions) for x in (key, key_rope, value))
            scores = rows[token] @ torch.cat((keys, ropes), -1).T * scale_value
            result[token] = scores.softmax(-1) @ values
    return [result.view(query.shape)]
