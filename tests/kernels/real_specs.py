"""Specs of real models' layers, for the trial at start."""

from dlpatch.kernels import contracts as ops


def real_specs(dtype):
    """Yields each contract with specs that are large, or that would provoke a careless trial."""

    def attention(heads, kv_heads, dim, scale=None, kind=ops.AttentionSpec, **more):
        scale = scale or dim**-0.5
        return kind(dtype=dtype, heads=heads, kv_heads=kv_heads, head_dim=dim, scale=scale, **more)

    def routing(experts, top_k, **more):
        return ops.RoutingSpec(dtype=dtype, experts=experts, top_k=top_k, **more)

    def experts(count, hidden, inner, **more):
        return ops.ExpertsSpec(
            dtype=dtype, experts=count, hidden_size=hidden, intermediate_size=inner, **more
        )

    grouped = {"groups": 8, "top_groups": 4, "scoring": "sigmoid", "biased": True, "renormalize": True}
    head = {"dtype": dtype, "in_features": 7168, "out_features": 129280}
    down = {"dtype": dtype, "in_features": 29568, "out_features": 8192}
    rotary = {"dtype": dtype, "head_dim": 128, "rotary_dim": 128}
    latent = {"dtype": dtype, "latent_dim": 512, "rope_dim": 64}
    norm = ops.NormSpec(dtype=dtype, size=7168, eps=1e-6)
    conv = ops.ConvSpec(dtype=dtype, channels=12288, width=4)
    delta = {"dtype": dtype, "key_heads": 16, "key_dim": 128, "value_dim": 128}
    clamped = vars(experts(128, 2880, 2880)) | {"limit": 7.0, "alpha": 1.702, "beta": 1.0, "biased": True}
    exchange = ops.ExchangeSpec(dtype=dtype, experts=256, hidden_size=7168, top_k=8, ranks=16)
    table = {
        ops.HyperMix: [
            ops.HyperMixSpec(dtype=dtype, streams=4, size=7168, norm_eps=1e-6, eps=1e-6, rounds=20)
        ],
        ops.PoolTokens: [
            ops.PoolSpec(dtype=dtype, size=512, ratio=4, overlaps=True),
            ops.PoolSpec(dtype=dtype, size=512, ratio=128),
        ],
        ops.PartialAttention: [ops.PartialAttentionSpec(dtype=dtype, heads=64, head_dim=512, scale=0.044)],
        ops.CausalConv1d: [conv],
        ops.GatedDelta: [
            ops.GatedDeltaSpec(**delta, value_heads=64, chain=4),
            ops.GatedDeltaSpec(**delta, value_heads=16, decay_by_channel=True),
        ],
        ops.SelectiveScan: [ops.ScanSpec(dtype=dtype, heads=128, head_dim=64, groups=8, state_size=128)],
        ops.GatedRmsNorm: [ops.GatedNormSpec(dtype=dtype, size=8192, eps=1e-5, groups=8, gate_first=True)],
        ops.IndexCacheWrite: [ops.IndexCacheSpec(dtype=dtype, head_dim=128)],
        ops.IndexTopK: [ops.IndexSpec(dtype=dtype, heads=64, head_dim=128, top_k=2048)],
        **{
            op: [ops.RoundedSpec(dtype=dtype, heads=8, size=128, format=name) for name in ("int4", "turbo4")]
            for op in (ops.EncodeRows, ops.ExpandCache)
        },
        ops.RoundRows: [ops.RowSpec(dtype=dtype, size=128)],
        ops.ByteCacheWrite: [ops.RowSpec(dtype=dtype, size=size) for size in (2, 656)],
        ops.Int8IndexTopK: [ops.IndexSpec(dtype=dtype, heads=32, head_dim=128, top_k=2048)],
        ops.Int8SparseLatentAttention: [
            ops.SparseLatentAttentionSpec(**latent, heads=64, scale=0.0625, top_k=2048)
        ],
        ops.SparseSinkAttention: [
            ops.SparseLatentAttentionSpec(**latent, heads=64, scale=0.0625, top_k=2048)
        ],
        ops.SparseLatentAttention: [
            ops.SparseLatentAttentionSpec(**latent, heads=128, scale=0.135, top_k=2048)
        ],
        ops.SinkAttention: [attention(64, 8, 64, sliding_window=128)],
        ops.ShardAttention: [attention(16, 1, 256, kind=ops.ShardAttentionSpec, ranks=8, rank=7)],
        ops.ShardLatentAttention: [
            ops.ShardLatentAttentionSpec(**latent, heads=128, scale=0.135, ranks=16, rank=3)
        ],
        ops.ShardSparseAttention: [
            ops.ShardSparseAttentionSpec(**latent, heads=64, scale=0.0625, top_k=2048, ranks=16, rank=15)
        ],
        ops.ShardInt8SparseAttention: [
            ops.ShardSparseAttentionSpec(**latent, heads=64, scale=0.0625, top_k=2048, ranks=8, rank=1)
        ],
        ops.AlibiAttention: [attention(32, 32, 128)],
        ops.CrossAttention: [attention(20, 20, 64)],
        ops.SpanAttention: [attention(16, 8, 256)],
        ops.ClampedExperts: [ops.ClampedExpertsSpec(**clamped)],
        ops.QuantisedClampedExperts: [
            ops.QuantisedClampedExpertsSpec(**clamped, projection="fp4_linear", group_size=32)
        ],
        ops.RmsNorm: [norm],
        ops.AddRmsNorm: [norm],
        ops.TopKTopP: [ops.SamplingSpec(dtype=dtype, vocabulary=262208)],
        ops.Draw: [ops.SamplingSpec(dtype=dtype, vocabulary=262208)],
        ops.GatedActivation: [ops.ActivationSpec(dtype=dtype, size=29568)],
        ops.Rotary: [ops.RotarySpec(**rotary, heads=(40, 40))],
        ops.MultimodalRotary: [ops.MultimodalRotarySpec(**rotary, sections=(16, 24, 24))],
        ops.CacheWrite: [ops.CacheSpec(dtype=dtype, kv_heads=40, head_dim=128)],
        ops.LatentCacheWrite: [ops.LatentCacheSpec(**latent)],
        ops.PagedAttention: [attention(32, 8, 128, sliding_window=4096), attention(8, 2, 256, scale=1.0)],
        ops.ChunkedAttention: [attention(40, 8, 128, kind=ops.ChunkedAttentionSpec, chunk_size=8192)],
        ops.LatentAttention: [ops.LatentAttentionSpec(**latent, heads=128, scale=0.135)],
        ops.Int8CacheWrite: [ops.CacheSpec(dtype=dtype, kv_heads=40, head_dim=128)],
        ops.Int8LatentCacheWrite: [ops.LatentCacheSpec(**latent)],
        ops.Int8PagedAttention: [attention(64, 8, 128), attention(8, 2, 256, scale=1.0, sliding_window=512)],
        ops.Int8LatentAttention: [ops.LatentAttentionSpec(**latent, heads=128, scale=0.135)],
        ops.RelativeAttention: [
            ops.RelativeAttentionSpec(
                dtype=dtype, heads=64, kv_heads=8, head_dim=128, scale=1 / 128, rank=16, extent=1024
            )
        ],
        ops.PooledTopK: [ops.PooledIndexSpec(dtype=dtype, heads=32, head_dim=128, top_k=2048, pool=16)],
        ops.SparseAttention: [
            ops.SparseAttentionSpec(dtype=dtype, heads=16, kv_heads=2, head_dim=256, scale=1 / 16, top_k=2051)
        ],
        ops.VisionAttention: [ops.VisionAttentionSpec(dtype=dtype, heads=16, head_dim=128, scale=0.11)],
        ops.MoeRouting: [
            routing(256, 8, **grouped, scale=2.5),
            routing(160, 6, groups=8, top_groups=3),
            routing(512, 10, renormalize=True),
            routing(64, 6, biased=True),
            routing(16, 1, scoring="sigmoid"),
        ],
        ops.Experts: [experts(256, 7168, 2048), experts(256, 7168, 2048, local=(240, 256))],
        ops.Dispatch: [exchange],
        ops.Combine: [exchange],
        ops.Linear: [ops.LinearSpec(**head)],
        ops.W8A8Linear: [ops.LinearSpec(**head)],
        ops.W4A16Linear: [ops.W4A16Spec(**down, group_size=128)],
        ops.StaticW8A8Linear: [ops.LinearSpec(**down)],
        ops.W4A8Linear: [ops.GroupedSpec(**down, group_size=29568)],
        ops.W8A16Linear: [ops.GroupedSpec(**down, group_size=29568)],
        ops.Fp8Linear: [ops.GroupedSpec(**down, group_size=128)],
        ops.Fp4Linear: [ops.GroupedSpec(**down, group_size=32)],
        ops.QuantisedExperts: [
            ops.QuantisedExpertsSpec(
                **vars(experts(256, 7168, 2048, local=(240, 256))), projection="w4a8_linear"
            )
        ],
        ops.Lora: [ops.LoraSpec(dtype=dtype, slots=64, rank=64, in_features=8192, out_features=28672)],
    }
    for contract, specs in table.items():
        yield from ((contract, spec) for spec in specs)
