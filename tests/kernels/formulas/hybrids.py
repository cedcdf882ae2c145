"""The attention of Inkling, GLM-5.3 and Qwen4."""

import torch

from tests.kernels.formulas.attention import causal


def _tokens(batch):
    """Yields each token's block table and position."""
    tables = [row for row, new in zip(batch.block_table, batch.query_lens, strict=True) for _ in range(new)]
    return enumerate(zip(tables, batch.positions, strict=True))


def relative_attention(spec, query, key_cache, value_cache, relative, table, sinks, batch):
    size, result = key_cache.shape[1], torch.zeros_like(query)
    for row, (blocks, position) in _tokens(batch):
        seen = torch.arange(position + 1).flip(0)[: spec.sliding_window]
        keys, values = (
            cache[blocks[seen // size], seen % size].repeat_interleave(spec.heads // spec.kv_heads, 1)
            for cache in (key_cache, value_cache)
        )
        scores = (keys * query[row]).sum(-1) * spec.scale
        scores[: spec.extent] += (relative[row] @ table).T[: len(seen)]
        shares = scores.exp() / (scores.exp().sum(0) + (0 if sinks is None else sinks[row].exp()))
        result[row] = (shares[..., None] * values).sum(0)
    return [result, key_cache, value_cache]


def sparse_attention(spec, query, key_cache, value_cache, indices, batch):
    seen = [[position for position in row if position >= 0] for row in indices.tolist()]
    return [causal(query, key_cache, value_cache, batch, spec.scale, seen=seen), key_cache, value_cache]


def pooled_top_k(spec, query, weights, key_cache, batch):
    size, best = key_cache.shape[1], query.new_full((len(query), spec.top_k + spec.pool - 1), -torch.inf)
    for row, (blocks, position) in _tokens(batch):
        lasts = torch.arange(position + 1)[spec.pool - 1 :: spec.pool]
        scores = (key_cache[blocks[lasts // size], lasts % size, 0] @ query[row].T).clamp(min=0) @ weights[
            row
        ]
        chosen = scores.sort(descending=True).values.repeat_interleave(spec.pool)[: spec.top_k]
        # A position in the token's own pool counts as its distance from the next token.
        own = -1.0 - torch.arange((position + 1) % spec.pool)
        best[row, : len(own) + len(chosen)] = torch.cat((own, chosen))
    return [best.sort().values, best.isinf().double(), torch.zeros_like(best[:, 1:]), key_cache]
