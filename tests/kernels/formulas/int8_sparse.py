"""Sparse attention over int8 caches."""

import torch

from tests.kernels.formulas import attention


def _floats(cache, dtype):
    return torch.from_numpy(cache.numpy().copy().view(dtype)).double()


def round_rows(spec, x):
    """No value may be more than half a step off."""
    return [torch.full_like(x, 0.5), x.abs().amax(-1) / 127]


def byte_cache_write(spec, rows, cache, batch):
    return attention.index_cache_write(spec, rows[:, None], cache, batch)


def int8_index_top_k(spec, query, query_scales, weights, key_cache, scale_cache, batch):
    keys = key_cache * _floats(scale_cache, "float16")
    best = attention.index_top_k(spec, query * query_scales[..., None], weights, keys, batch)
    return [*best[:-1], key_cache, scale_cache]


def int8_sparse_latent_attention(spec, query_latent, query_rope, cache, indices, batch):
    size, floats = spec.latent_dim, _floats(cache[..., spec.latent_dim :], "float32")
    rope, scales = floats[..., : spec.rope_dim], floats[..., spec.rope_dim :]
    latent = cache[..., :size] * scales.repeat_interleave(size // scales.shape[-1], -1)
    result = attention.sparse_latent_attention(spec, query_latent, query_rope, latent, rope, indices, batch)
    return [result[0], cache]
