"""Stands in for MetaX's flash_attn 2.6, as MetaX's own vLLM plugin calls it. It has no `out` argument."""

import torch

from tests.vendors.stand_ins.arithmetic import attend, gather_pages
from tests.vendors.stand_ins.checks import HALF, expect, lengths_of, unused
from tests.vendors.stand_ins.runtime import kernel


def _pages(q, k, v, block_table, lengths):
    _, block_size, _, _ = expect(k, [None, None, None, q.shape[-1]], q.dtype, "rows")
    assert block_size in (16, 32, 64, 128, 256), f"blocks of {block_size}"
    expect(v, k.shape, q.dtype, "rows")
    expect(block_table, [len(lengths), None], torch.int32, "rows")
    rows = list(zip(block_table, lengths, strict=True))
    return [[gather_pages(cache, *row) for row in rows] for cache in (k, v)]


def _attend_each(queries, keys, values, scale, causal, window_size, softcap):
    dim = queries[0].shape[-1]
    assert dim % 8 == 0 and dim <= 512, f"head size {dim}"
    assert window_size[1] in (-1, 0) and (causal or window_size == (-1, -1))
    options = dim**-0.5 if scale is None else scale, causal, window_size[0], float(softcap)
    return [attend(*sequence, *options) for sequence in zip(queries, keys, values, strict=True)]


@kernel
def flash_attn_varlen_func(
    q,
    k,
    v,
    cu_seqlens_q,
    cu_seqlens_k,
    max_seqlen_q,
    max_seqlen_k,
    *,
    softmax_scale=None,
    causal=False,
    window_size=(-1, -1),
    softcap=0.0,
    alibi_slopes=None,
    block_table=None,
):
    unused(alibi_slopes=alibi_slopes)
    tokens, _, dim = expect(q, [None] * 3, HALF, "rows")
    queries = q.split(lengths_of(cu_seqlens_q, max_seqlen_q, tokens))
    if block_table is None:
        expect(v, expect(k, [None, None, dim], q.dtype, "rows"), q.dtype, "rows")
        lengths = lengths_of(cu_seqlens_k, max_seqlen_k, len(k))
        keys, values = k.split(lengths), v.split(lengths)
    else:
        keys, values = _pages(q, k, v, block_table, lengths_of(cu_seqlens_k, max_seqlen_k))
    return torch.cat(_attend_each(queries, keys, values, softmax_scale, causal, window_size, softcap))


@kernel
def flash_attn_with_kvcache(
    q,
    k_cache,
    v_cache,
    *,
    cache_seqlens,
    block_table,
    softmax_scale=None,
    causal=False,
    window_size=(-1, -1),
    softcap=0.0,
):
    expect(q, [None] * 4, HALF, "rows")
    expect(cache_seqlens, [len(q)], torch.int32)
    keys, values = _pages(q, k_cache, v_cache, block_table, cache_seqlens.tolist())
    return torch.stack(_attend_each(q, keys, values, softmax_scale, causal, window_size, softcap))
