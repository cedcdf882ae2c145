"""DeepSeek-V4."""

PUBLISHED = {"deepseek_v4": {"topk_method": "noaux_tc"}}
TINY = {
    "deepseek_v4": {
        "hidden_size": 256,
        "num_hidden_layers": 3,
        "layer_types": ["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"],
        "mlp_layer_types": ["hash_moe", "moe", "moe"],
        # Fewer entries than the long prompt has, and a limit that the activations reach.
        "index_topk": 16,
        "swiglu_limit": 3.0,
    }
}
RENAMED = {
    "deepseek_v4": {
        r"^model\.": "",
        r"^embed_tokens\.": "embed.",
        r"^hc_head\.hc_": "hc_head_",
        r"\.attn\.norm\.": ".attn.kv_norm.",
    }
}
