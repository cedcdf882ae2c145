"""Attention over one rank's shard of the cache."""

import torch


def over_a_shard(spec, query, key_cache, value_cache, batch, cap=None, chosen=None):
    size, group = key_cache.shape[1], query.shape[1] // key_cache.shape[2]
    result = query.new_zeros(*query.shape[:2], value_cache.shape[-1])
    logs = query.new_full(query.shape[:2], -torch.inf)
    for row, (table, total) in enumerate(zip(batch.block_table.tolist(), batch.kv_lens, strict=True)):
        held = [p for p in range(total) if p // spec.interleave % spec.ranks == spec.rank]
        if places := [place for place, p in enumerate(held) if chosen is None or p in chosen[row]]:
            keys, values = (
                torch.stack([c[table[p // size], p % size] for p in places]).repeat_interleave(group, 1)
                for c in (key_cache, value_cache)
            )
            scores = (keys * query[row]).sum(-1) * spec.scale
            weights = (torch.tanh(scores / cap) * cap if cap else scores).exp()
            result[row] = (weights[..., None] * values).sum(0) / weights.sum(0)[:, None]
            logs[row] = weights.sum(0).log()
    return [result, logs]


def shard_attention(spec, query, key_cache, value_cache, batch):
    return [*over_a_shard(spec, query, key_cache, value_cache, batch, spec.soft_cap), key_cache, value_cache]


def shard_latent_attention(spec, query_latent, query_rope, latent_cache, rope_cache, batch):
    return shard_sparse_attention(spec, query_latent, query_rope, latent_cache, rope_cache, None, batch)


def shard_sparse_attention(spec, query_latent, query_rope, latent_cache, rope_cache, indices, batch):
    query, keys = torch.cat((query_latent, query_rope), -1), torch.cat((latent_cache, rope_cache), -1)
    chosen = None if indices is None else indices.tolist()
    return [*over_a_shard(spec, query, keys, latent_cache, batch, chosen=chosen), latent_cache, rope_cache]


def shard_int8_sparse_attention(spec, query_latent, query_rope, cache, indices, batch):
    size = spec.latent_dim
    floats = torch.from_numpy(cache[..., size:].numpy().copy().view("float32")).double()
    rope, scales = floats[..., : spec.rope_dim], floats[..., spec.rope_dim :]
    latent = cache[..., :size] * scales.repeat_interleave(size // scales.shape[-1], -1)
    return [*shard_sparse_attention(spec, query_latent, query_rope, latent, rope, indices, batch)[:2], cache]
