"""Models with recurrent layers."""

_KIMI_LAYERS = {"kda_layers": [1, 2, 4], "full_attn_layers": [3]}
_LOCAL, _GLOBAL = "hybrid_sliding", "hybrid"
_INKLING = {"num_hidden_layers": 3, "layer_types": [_LOCAL, _GLOBAL, _LOCAL], "local_layer_ids": [0, 2]}
_INKLING |= {"rel_extent": 40}
# With few heads, many pools score zero, and any choice among them would be right.
_QWEN4 = {"indexer_n_heads": 32, "indexer_head_dim": 128, "hc_lowrank": 32, "num_hidden_layers": 4}
_QWEN4 |= {"ple_layer_ids": [2], "ngram_vocab_size_base": 500, "split_ngram_parts": 4, "ple_embed_dim": 256}
_QWEN4 |= {"output_gate_type": "sigmoid"}

PUBLISHED = {
    "inkling_text": {"use_embed_norm": True, "use_global_scale": True, "log_scaling_n_floor": 128000},
    "kimi_linear": {
        "mla_use_nope": True,
        "first_k_dense_replace": 1,
        "moe_router_activation_func": "sigmoid",
    },
    "nemotron_h_omni": {
        "patch_size": 16,
        "force_image_size": 512,
        "norm_mean": [0.5] * 3,
        "norm_std": [0.5] * 3,
    }
    | {"template": "n5h_5p5_nanov2", "ps_version": "v2", "image_tag_type": "internvl"},
    "radio": {"args": {"model": "vit_huge_patch16_224"}},
    "qwen4_moe_text": {"full_attention_interval": 4, "partial_rotary_factor": 0.25},
}

TINY = {
    "glm5_next_text": {
        "num_hidden_layers": 4,
        "layer_types": ["linear_attention", "indexed_attention", "indexed_attention", "linear_attention"],
        "indexer_types": ["full", "full", "shared", "full"],
        "mlp_layer_types": ["dense", "sparse", "sparse", "sparse"],
        "num_key_value_heads": 4,
        "linear_num_heads": 2,
        "index_kpool": 8,
        "swiglu_limit": 2.0,
    },
    "inkling2_text": _INKLING | {"n_layers_per_attn_res_block": 2},
    "inkling_text": _INKLING | {"mlp_layer_types": ["dense", "sparse", "sparse"]},
    # With fewer layers than scales, transformers needs scipy to choose among them.
    "inkling_vision": {"patch_size": 2, "num_hidden_layers": 3},
    "kimi_linear": {
        "num_hidden_layers": 4,
        "num_key_value_heads": 4,
        "linear_attn_config": {"head_dim": 128, "num_heads": 4, "short_conv_kernel_size": 4, **_KIMI_LAYERS},
    },
    "lfm2": {"hidden_size": 256, "conv_dim": 256, "block_dim": 256},
    "nemotron_h": {"dtype": "bfloat16"},
    "qwen4_exp_text": _QWEN4,
    "qwen4_moe_text": _QWEN4,
    "zaya": {"num_hidden_layers": 2, "layer_types": [_GLOBAL, _LOCAL], "sliding_window": 24},
}

# transformers saves the dense first layer under the name of a mixture.
RENAMED = {"kimi_linear": {r"layers\.0\.block_sparse_moe\.": "layers.0.mlp."}}
