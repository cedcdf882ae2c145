"""What the Ascend simulator must have counted after a model has generated."""

FUSED = {
    "rms_norm": "npu_rms_norm",
    "add_rms_norm": "npu_add_rms_norm",
    "rotary": ("npu_apply_rotary_pos_emb", "npu_rotary_mul"),
    "gated_activation": "npu_swiglu",
    "cache_write": "npu_scatter_nd_update_",
    "paged_attention": "npu_fused_infer_attention_score",
    "latent_attention": "npu_fused_infer_attention_score",
    "vision_attention": "npu_fused_infer_attention_score",
    "sink_attention": "npu_fused_infer_attention_score",
    "alibi_attention": "npu_fused_infer_attention_score",
    "index_cache_write": "npu_scatter_nd_update_",
    "index_top_k": "npu_lightning_indexer",
    "sparse_latent_attention": "npu_sparse_flash_attention",
    "causal_conv1d": "npu_scatter_nd_update_",
    "gated_rms_norm": "npu_rms_norm",
    "clamped_experts": "npu_clipped_swiglu",
    "moe_routing": "npu_moe_gating_top_k",
    "experts": "npu_grouped_matmul",
    "w8a8_linear": "npu_quant_matmul",
    "w4a16_linear": "npu_weight_quant_batchmatmul",
}
FUSED_ON_310P = {
    "rms_norm": "npu_rms_norm",
    "add_rms_norm": "npu_add_rms_norm",
    "rotary": "npu_apply_rotary_pos_emb",
    "gated_activation": "npu_swiglu",
    "paged_attention": "npu_incre_flash_attention",
    "experts": "npu_grouped_matmul",
}


def is_310p(target):
    return (target.chip or "").upper() == "310P"


def assert_fused(target, engine, ops):
    """The vendor's own op ran for each of `ops`, and none of them took the reference."""
    fused = FUSED_ON_310P if is_310p(target) else FUSED
    counts, fallbacks = engine.observed.device_counts(), engine.observed.fallbacks()
    for op in ops & fused.keys():
        ran = any(count for name, count in counts.items() if name.startswith(fused[op]))
        assert ran, f"{fused[op]} never ran: {dict(counts)}"
        assert op not in fallbacks, f"{op} took the reference: {fallbacks[op]}"


def assert_graphs_as_asked(target, engine):
    replays = engine.observed.device_counts()["graph replays"]
    assert bool(replays) == (not engine.options.eager and not is_310p(target)), engine.observed.fallbacks()
