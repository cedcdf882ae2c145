"""As ragged.py, for the recurrent ops, the sparse ops and the variants of attention and experts."""

from dataclasses import replace

import torch

from dlpatch.kernels import contracts as ops
from dlpatch.kernels.ops.attention import paged_trial


def with_slots(make, lengths):
    """Gives every other row a slot to write that is not the one it reads."""
    reads = torch.arange(1, len(lengths) + 1, dtype=torch.int32)
    writes = torch.where(reads % 2 == 0, reads + len(lengths), reads)
    return make.batch(lengths, 16).replace(state_reads=reads, state_writes=writes)


def stateful(make, contract, spec, lengths):
    """Returns a call in which the slots of new sequences hold NaN."""
    batch = with_slots(make, lengths)
    options = {"has_bias": True} if contract is ops.CausalConv1d else {}
    arguments = contract._arguments(make, spec, batch, 2 * len(batch) + 1, make.dtype, **options)
    for row, (cached, _) in enumerate(lengths):
        if not cached:
            arguments["state"][batch.state_reads[row]] = torch.nan
    return contract, spec, arguments


def recurrent(make, pick):
    def lengths():
        return [(cached, pick((1, 2, 7, 8, 9, 17))) for cached in (0, 0, 5, 5)]

    for channels in (1, 15, 48, 3100):
        spec = ops.ConvSpec(dtype=make.dtype, channels=channels, width=pick((2, 3, 4, 9)))
        yield stateful(make, ops.CausalConv1d, spec, lengths())
    for dim in (1, 3, 16, 24, 64, 150):
        width, groups, heads = pick((2, 15, 16, 33, 64)), pick((1, 2)), pick((1, 3, 19))
        for by_channel in (False, True):
            kind = {"dtype": make.dtype, "float32_state": pick((True, False)), "decay_by_channel": by_channel}
            spec = ops.GatedDeltaSpec(
                key_heads=groups, value_heads=groups * min(heads, 3), key_dim=width, value_dim=dim, **kind
            )
            yield stateful(make, ops.GatedDelta, spec, lengths())
            spec = ops.ScanSpec(heads=groups * heads, head_dim=dim, groups=groups, state_size=width, **kind)
            yield stateful(make, ops.SelectiveScan, spec, lengths())
        spec = ops.GatedNormSpec(
            dtype=make.dtype, size=dim * heads, eps=1e-6, groups=heads, gate_first=pick((True, False))
        )
        yield ops.GatedRmsNorm, spec, ops.GatedRmsNorm._arguments(make, spec, (5, 2), 1.0, make.dtype)


def poison(arguments):
    """Makes every slot and block that no sequence owns unusable."""
    batch = arguments["batch"]
    for name, cache in arguments.items():
        if name.endswith("cache"):
            cache[cache == 100] = torch.nan
            block_size = cache.shape[1]
    for row, length in zip(batch.block_table, batch.kv_lens, strict=True):
        row[-(-length // block_size) :] = -7
    return arguments


def index(make, spec, lengths, block_size):
    steps = [(make.batch(lengths, block_size), block_size, "")]
    [(_, arguments, _)] = ops.IndexTopK._calls(make, spec, steps, make.dtype)
    return ops.IndexTopK, spec, poison(arguments)


def sparse_attention(make, spec, lengths, block_size):
    arguments = ops.SparseLatentAttention._arguments(make, spec, make.batch(lengths, block_size), block_size)
    return ops.SparseLatentAttention, spec, poison(arguments)


def sparse(make, pick):
    for heads in (1, 5, 17, 33, 64):
        top_k, dim, block_size = pick((1, 31, 100)), pick((7, 32, 72)), pick((1, 3, 16, 128))
        lengths = [(top_k - 1, 2), (0, 3), (1020, pick((5, 19))), (pick((2047, 2048)), 1)]
        spec = ops.IndexSpec(dtype=make.dtype, heads=heads, head_dim=dim, top_k=top_k)
        yield index(make, spec, lengths, block_size)
        spec = ops.SparseLatentAttentionSpec(
            dtype=make.dtype, heads=heads, latent_dim=dim, rope_dim=32, scale=0.1, top_k=top_k
        )
        yield sparse_attention(make, spec, lengths, block_size)


def pooled(make, pick):
    for heads, dim, pool in (1, 7, 2), (5, 72, 3), (17, 32, 16), (64, 64, 128):
        block_size, sizes = pick((1, 3, 16, 128)), {"dtype": make.dtype, "heads": heads, "head_dim": dim}
        steps = [
            (make.batch([(0, pool + 2), (2 * pool - 2, 3), (2200, 2), (383, 1)], block_size), block_size, "")
        ]
        spec = ops.PooledIndexSpec(**sizes, top_k=pool * pick((1, 5)), pool=pool)
        [(_, arguments, _)] = ops.PooledTopK._calls(make, spec, steps)
        yield ops.PooledTopK, spec, poison(arguments)
        spec = ops.PartialAttentionSpec(**sizes, scale=0.1)
        arguments = ops.PartialAttention._arguments(make, spec, *steps[0][:2], pick((1, 33, 130)))
        yield ops.PartialAttention, spec, poison(arguments)
        for overlaps in (False, True):
            spec = ops.PoolSpec(dtype=make.dtype, size=dim, ratio=pool, overlaps=overlaps)
            yield ops.PoolTokens, spec, poison(ops.PoolTokens._arguments(make, spec, *steps[0][:2]))


def attention_variants(make, pick):
    for group, dim in (1, 512), (3, 256), (5, 7), (8, 64), (50, 32):
        sizes = {"dtype": make.dtype, "heads": 2 * group, "kv_heads": 2, "head_dim": dim, "scale": dim**-0.5}
        spec = ops.AttentionSpec(**sizes, soft_cap=pick((None, 50.0)))
        windowed = replace(spec, sliding_window=pick((None, 1, 33, 100)))
        chunked = ops.ChunkedAttentionSpec(**sizes, chunk_size=pick((1, 5, 67, 133)))
        relative = ops.RelativeAttentionSpec(**sizes, rank=pick((1, 16)), extent=pick((1, 33, 100, 512)))
        for contract, calls in [
            (ops.RelativeAttention, ops.RelativeAttention.trial(make, relative)),
            (ops.PagedAttention, paged_trial(make, spec, None)),
            (ops.SinkAttention, ops.SinkAttention.trial(make, windowed)),
            (ops.AlibiAttention, ops.AlibiAttention.trial(make, windowed)),
            (ops.SpanAttention, ops.SpanAttention.trial(make, spec)),
            (ops.ChunkedAttention, ops.ChunkedAttention.trial(make, chunked)),
        ]:
            yield from ((contract, own, poison(arguments)) for own, arguments, _ in calls)
    for dim in (1, 26, 72, 88, 104, 256):
        spec = ops.VisionAttentionSpec(dtype=make.dtype, heads=2, head_dim=dim, scale=0.1)
        yield from ((ops.VisionAttention, *call[:2]) for call in ops.VisionAttention.trial(make, spec))


def clamped_experts(make, pick):
    for tokens, hidden, inner in (1, 5, 9), (7, 70, 17), (400, 33, 16):
        sizes = {"experts": 4, "hidden_size": hidden, "intermediate_size": inner, "local": (1, 3)}
        spec = ops.ClampedExpertsSpec(dtype=make.dtype, limit=1.5, alpha=1.7, beta=1.0, biased=True, **sizes)
        ids = make.shuffled(tokens, 4)[:, :3].int()
        arguments = {"x": make.normal(tokens, hidden), "weights": torch.rand(tokens, 3), "ids": ids}
        yield ops.ClampedExperts, spec, arguments | ops.ClampedExperts.example(make, spec)


GROUPS = (recurrent, sparse, pooled, attention_variants, clamped_experts)
