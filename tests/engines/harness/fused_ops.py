"""What the Ascend simulator must have counted after a model has generated."""

FUSED = {
    "rms_norm": "npu_rms_norm",
    "add_rms_norm": "npu_add_rms_norm",
    "rotary": "npu_apply_rotary_pos_emb",
    "gated_activation": "npu_swiglu",
    "cache_write": "npu_scatter_nd_update_",
    "paged_attention": "npu_fused_infer_attention_score",
    "experts": "npu_grouped_matmul",
    "w8a8_linear": "npu_quant_matmul",
    "w4a16_linear": "npu_weight_quant_batchmatmul",
}
FUSED_ON_310P = {
    "rms_norm": "npu_rms_norm",
    "add_rms_norm": "npu_add_rms_norm",
    "rotary": "npu_apply_rotary_pos_emb",
    "paged_attention": "npu_incre_flash_attention",
}
DENSE_OPS = {"rms_norm", "add_rms_norm", "rotary", "gated_activation", "cache_write", "paged_attention"}


def is_310p(target):
    return (target.chip or "").upper() == "310P"


def assert_fused(target, engine, ops):
    """The vendor's own op ran for each of `ops`, and none of them took the reference."""
    fused = FUSED_ON_310P if is_310p(target) else FUSED
    counts, fallbacks = engine.seen.device_counts(), engine.seen.fallbacks()
    for op in ops & fused.keys():
        assert counts[fused[op]], f"{fused[op]} never ran: {dict(counts)}"
        assert op not in fallbacks, f"{op} took the reference: {fallbacks[op]}"


def assert_decode_never_synchronised(engine):
    counts = engine.seen.device_counts()
    assert counts["decode passes"], dict(counts)
    places = [key for key in counts if key.startswith("sync at")]
    assert not counts["syncs in decode passes"], places


def assert_graphs_as_asked(target, engine):
    replays = engine.seen.device_counts()["graph replays"]
    assert bool(replays) == (not engine.options.eager and not is_310p(target)), engine.seen.fallbacks()
