import torch

from tests.vendors.stand_ins.arithmetic import attend, gather_pages
from tests.vendors.stand_ins.checks import FLOATS, expect, lengths_of, unused, within
from tests.vendors.stand_ins.runtime import kernel

BLOCK_SIZE = 16


def _by_token(like, k_cache, v_cache):
    expect(v_cache, expect(k_cache, [None, None, BLOCK_SIZE, like.shape[-1]], like.dtype), like.dtype)
    return k_cache.transpose(1, 2), v_cache.transpose(1, 2)


def _pages(q, k_cache, v_cache, block_tables, lengths):
    expect(block_tables, [len(lengths), None], torch.int32)
    caches = _by_token(q, k_cache, v_cache)
    return [
        [gather_pages(cache, *row) for cache in caches] for row in zip(block_tables, lengths, strict=True)
    ]


def _check_output(out, q):
    expect(out, q.shape, q.dtype, "rows")
    assert out.data_ptr() != q.data_ptr(), "the output may not be the query"


@kernel
def reshape_paged_cache(k, v, k_cache, v_cache, slot_mapping):
    tokens, _, _ = expect(k, [None, k_cache.shape[1], None], FLOATS, "rows")
    expect(v, k.shape, k.dtype, "rows")
    expect(slot_mapping, [tokens], torch.int32)
    slots = within(slot_mapping, len(k_cache) * BLOCK_SIZE)
    for cache, rows in zip(_by_token(k, k_cache, v_cache), (k, v), strict=True):
        cache[slots // BLOCK_SIZE, slots % BLOCK_SIZE] = rows


@kernel
def flash_attention(
    q,
    k,
    v,
    out,
    cu_seq_lens_q,
    cu_seq_lens_kv,
    alibi_slope,
    attn_bias,
    max_seq_len_q,
    max_seq_len_kv,
    softmax_scale,
    is_causal,
    window_size_left=-1,
    window_size_right=-1,
    *,
    block_tables=None,
):
    unused(alibi_slope=alibi_slope, attn_bias=attn_bias)
    assert window_size_right == -1 or (is_causal and window_size_right == 0)
    tokens, _, dim = expect(q, [None] * 3, FLOATS, "rows")
    _check_output(out, q)
    if block_tables is None:
        expect(v, expect(k, [None, None, dim], q.dtype, "rows"), q.dtype, "rows")
        lengths = lengths_of(cu_seq_lens_kv, max_seq_len_kv, len(k))
        keys_and_values = zip(k.split(lengths), v.split(lengths), strict=True)
    else:
        keys_and_values = _pages(q, k, v, block_tables, lengths_of(cu_seq_lens_kv, max_seq_len_kv))
    sequences = zip(q.split(lengths_of(cu_seq_lens_q, max_seq_len_q, tokens)), keys_and_values, strict=True)
    results = [attend(query, *pair, softmax_scale, is_causal, window_size_left) for query, pair in sequences]
    return out.copy_(torch.cat(results))


@kernel
def single_query_cached_kv_attn(
    q,
    k_cache,
    v_cache,
    out,
    block_tables,
    context_lens,
    k_cache_quant_scale,
    v_cache_quant_scale,
    alibi_slopes,
    max_context_len,
    windows_size_left,
    windows_size_right,
    softmax_scale,
    /,
):
    unused(k_scale=k_cache_quant_scale, v_scale=v_cache_quant_scale, alibi_slopes=alibi_slopes)
    sequences, tokens, heads, _ = expect(q, [None] * 4, FLOATS, "rows")
    _check_output(out, q)
    expect(context_lens, [sequences], torch.int32)
    assert windows_size_right == -1 and tokens * heads // k_cache.shape[1] <= 128
    assert max_context_len <= 0 or max_context_len >= context_lens.max(), "max_context_len is too small"
    keys_and_values = _pages(q, k_cache, v_cache, block_tables, context_lens.tolist())
    for result, query, pair in zip(out, q, keys_and_values, strict=True):
        result.copy_(attend(query, *pair, softmax_scale, True, windows_size_left))
    return out
