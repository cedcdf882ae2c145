"""The models with sinks or an indexer."""

# transformers reads the published names of these tensors, but does not find its way back to them.
_HY_V4 = {
    r"\.hc_pre\.(hc_attn_layer|hc_mlp_layer)\.": r".\1.hc_pre.",
    r"\.(hc_pre\.hc_head|hc_head\.hc_pre)\.": ".hc_head.",
    r"(mlp|shared_experts)\.linear_gate\.": r"\1.gate_proj.",
}
# vLLM gives the norms inside this attention the config's epsilon, and transformers 1e-6, or the other way
# round. That is no error to speak of, until it decides a tie in the indexer.
TINY = {name: {"rms_norm_eps": 1e-6} for name in ("glm_moe_dsa", "hy_v4", "hy_v4_vl_text")}
TINY["dots3_note_text"] = {"sliding_window": 24}
RENAMED = {"hy_v4": _HY_V4, "hy_v4_vl": _HY_V4}
