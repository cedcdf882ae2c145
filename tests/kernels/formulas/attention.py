"""Attention and its caches."""

import torch


def causal(
    query,
    key_cache,
    value_cache,
    batch,
    scale,
    window=None,
    cap=None,
    chunk=None,
    sinks=None,
    slopes=None,
    seen=None,
):
    size, group = key_cache.shape[1], query.shape[1] // key_cache.shape[2]
    result = query.new_zeros(*query.shape[:2], value_cache.shape[-1])
    row = 0
    for table, new, total in zip(batch.block_table.tolist(), batch.query_lens, batch.kv_lens, strict=True):
        keys, values = (
            torch.stack([c[table[p // size], p % size] for p in range(total)]).repeat_interleave(group, 1)
            for c in (key_cache, value_cache)
        )
        for position in range(total - new, total):
            backs = [] if batch.tree_mask is None else batch.tree_mask[row].nonzero()[:, 0].tolist()
            branch = [place for place in range(position + 1) if position - place not in backs]
            last = len(branch) - 1
            first = last - last % chunk if chunk else max(0, last + 1 - (window or total))
            visible = branch[first:] if seen is None else seen[row]
            scores = (keys[visible] * query[row]).sum(-1) * scale
            scores = torch.tanh(scores / cap) * cap if cap else scores
            if slopes is not None:
                scores = scores - slopes * (last - torch.arange(first, last + 1))[:, None]
            shares = scores.exp() / (scores.exp().sum(0) + (0 if sinks is None else sinks.exp()))
            result[row] = (shares[..., None] * values[visible]).sum(0)
            row += 1
    return result


def paged_attention(spec, query, key, value, key_cache, value_cache, batch):
    result = causal(query, key_cache, value_cache, batch, spec.scale, spec.sliding_window, spec.soft_cap)
    return [result, key_cache, value_cache]


def chunked_attention(spec, query, key, value, key_cache, value_cache, batch):
    return [
        causal(query, key_cache, value_cache, batch, spec.scale, chunk=spec.chunk_size),
        key_cache,
        value_cache,
    ]


def latent_attention(spec, query_latent, query_rope, latent_cache, rope_cache, batch):
    query, keys = torch.cat((query_latent, query_rope), -1), torch.cat((latent_cache, rope_cache), -1)
    return [causal(query, keys, latent_cache, batch, spec.scale), latent_cache, rope_cache]


def cache_write(spec, key, value, key_cache, value_cache, batch):
    for values, target in ((key, key_cache), (value, value_cache)):
        for row, slot in enumerate(batch.slots.tolist()):
            target.flatten(0, 1)[slot] = values[row]
    return [key_cache, value_cache]


def int8_cache_write(spec, key, value, key_cache, value_cache, steps, batch):
    rows = [(x / s + o).round().clamp(-128, 127) for x, s, o in zip((key, value), *steps, strict=True)]
    return cache_write(spec, *rows, key_cache, value_cache, batch)


def int8_latent_cache_write(spec, latent, rope, latent_cache, rope_cache, scale, batch):
    return cache_write(spec, (latent / scale).round().clamp(-128, 127), rope, latent_cache, rope_cache, batch)


def int8_paged_attention(spec, query, key_cache, value_cache, steps, batch):
    caches = [(x.double() - o) * s for x, s, o in zip((key_cache, value_cache), *steps, strict=True)]
    return [paged_attention(spec, query, None, None, *caches, batch)[0], key_cache, value_cache]


def int8_latent_attention(spec, query_latent, query_rope, latent_cache, rope_cache, scale, batch):
    result = latent_attention(spec, query_latent, query_rope, latent_cache * scale, rope_cache, batch)[0]
    return [result, latent_cache, rope_cache]


def vision_attention(spec, query, key, value, lengths):
    image = torch.repeat_interleave(torch.tensor(lengths))
    q, k, v = (x.transpose(0, 1) for x in (query, key, value))
    attend = torch.nn.functional.scaled_dot_product_attention
    return [attend(q, k, v, image[:, None] == image, scale=spec.scale).transpose(0, 1)]


latent_cache_write = cache_write


def sink_attention(spec, query, key, value, key_cache, value_cache, sinks, batch):
    result = causal(
        query, key_cache, value_cache, batch, spec.scale, spec.sliding_window, spec.soft_cap, sinks=sinks
    )
    return [result, key_cache, value_cache]


def alibi_attention(spec, query, key, value, key_cache, value_cache, slopes, batch):
    result = causal(
        query, key_cache, value_cache, batch, spec.scale, spec.sliding_window, spec.soft_cap, slopes=slopes
    )
    return [result, key_cache, value_cache]


def cross_attention(spec, query, key_cache, value_cache, batch):
    rows = zip(batch.query_lens, batch.kv_lens, strict=True)
    seen = [list(range(total)) for new, total in rows for _ in range(new)]
    result = causal(query, key_cache, value_cache, batch, spec.scale, cap=spec.soft_cap, seen=seen)
    return [result, key_cache, value_cache]


def span_attention(spec, query, key_cache, value_cache, firsts, stops, batch):
    seen = [list(range(*span)) for span in zip(firsts, stops, strict=True)]
    return [
        causal(query, key_cache, value_cache, batch, spec.scale, cap=spec.soft_cap, seen=seen),
        key_cache,
        value_cache,
    ]


def sparse_latent_attention(spec, query_latent, query_rope, latent_cache, rope_cache, indices, batch):
    return sparse_sink_attention(
        spec, query_latent, query_rope, latent_cache, rope_cache, indices, None, batch
    )


def sparse_sink_attention(spec, query_latent, query_rope, latent_cache, rope_cache, indices, sinks, batch):
    query, keys = torch.cat((query_latent, query_rope), -1), torch.cat((latent_cache, rope_cache), -1)
    seen = [[position for position in row if position >= 0] for row in indices.tolist()]
    return [
        causal(query, keys, latent_cache, batch, spec.scale, seen=seen, sinks=sinks),
        latent_cache,
        rope_cache,
    ]


def index_cache_write(spec, key, key_cache, batch):
    return cache_write(spec, key, key, key_cache, key_cache, batch)[:1]


def index_top_k(spec, query, weights, key_cache, batch):
    size, best = key_cache.shape[1], query.new_full((len(query), spec.top_k), -torch.inf)
    tables = [
        table for table, new in zip(batch.block_table, batch.query_lens, strict=True) for _ in range(new)
    ]
    for row, (table, position) in enumerate(zip(tables, batch.positions, strict=True)):
        seen = torch.arange(position + 1)
        scores = (key_cache[table[seen // size], seen % size, 0] @ query[row].T).clamp(min=0) @ weights[row]
        best[row, : position + 1] = scores.sort(descending=True).values[: spec.top_k]
    return [best.flip(1), best.isinf().double(), torch.zeros_like(best[:, 1:]), key_cache]
