"""What the rules of `shrinking` cannot know, by model type."""

_SLIDING, _FULL, _LINEAR = "sliding_attention", "full_attention", "linear_attention"


def _rope(kind, theta, **parameters):
    older_spelling = {"type": kind} if kind in ("yarn", "longrope", "dynamic") else {}
    return {"rope_parameters": {"rope_type": kind, "rope_theta": theta, **older_spelling, **parameters}}


def _llama3(theta):
    bands = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
    return _rope("llama3", theta, factor=8.0, **bands) | {"max_position_embeddings": 131072}


def _yarn(theta, factor=4.0, **parameters):
    scaled = _rope("yarn", theta, factor=factor, original_max_position_embeddings=4096, **parameters)
    return scaled | {"max_position_embeddings": int(4096 * factor)}


def _longrope(frequencies, **parameters):
    factors = {
        "short_factor": [1 + index / frequencies for index in range(frequencies)],
        "long_factor": [1.0 + index for index in range(frequencies)],
    }
    scaled = _rope("longrope", 10000.0, original_max_position_embeddings=4096, **factors, **parameters)
    return scaled | {"max_position_embeddings": 131072}


def _by_layer_type(sliding, full):
    return {"rope_parameters": {_SLIDING: sliding["rope_parameters"], _FULL: full["rope_parameters"]}}


def _deepseek_yarn(mscale):
    return _yarn(10000.0, 40.0, beta_fast=32.0, beta_slow=1.0, mscale=mscale, mscale_all_dim=mscale)


_BIASED_ROUTER = {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "moe_layer_freq": 1}
_GATED_DELTA = {"full_attention_interval": 4}
_GLM_MOE = {"head_dim": 128, "attention_bias": True, "routed_scaling_factor": 2.5}
_HUNYUAN = {"use_qk_norm": True} | _rope("dynamic", 10000.0, alpha=1000.0, factor=1.0)
_GEMMA_EXPERTS = {"num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704}
_BOTH_KINDS = {"num_hidden_layers": 2, "layer_types": [_SLIDING, _FULL]}
_ATTENTION_AND_CONVOLUTION = {"num_hidden_layers": 3, "layer_types": ["conv", _FULL, "conv"]}

#: What published checkpoints have and the class's defaults lack, at its real size. The rules shrink it.
PUBLISHED = {
    "afmoe": {"n_group": 1, "topk_group": 1, "route_norm": True, "score_func": "sigmoid"},
    "arcee": _yarn(10000.0, 20.0, beta_fast=32.0, beta_slow=1.0, mscale=1.0),
    "cohere2_moe": {"num_shared_experts": 2, "expert_selection_fn": "sigmoid"},
    "cohere_compass": {"tie_word_embeddings": True},
    "cohere_compass_text": {
        "rope_parameters": {_SLIDING: {"rope_type": "default", "rope_theta": 5e4}, _FULL: None}
    },
    "deepseek_v2": {
        **_deepseek_yarn(0.707),
        **{"topk_method": "group_limited_greedy", "scoring_func": "softmax", "moe_layer_freq": 1},
        **{"n_group": 8, "topk_group": 3, "num_experts_per_tok": 6, "first_k_dense_replace": 1},
    },
    "deepseek_v3": _deepseek_yarn(1.0) | _BIASED_ROUTER,
    "deepseek_v32": _deepseek_yarn(1.0) | _BIASED_ROUTER,
    "deepseek_v4": _yarn(10000.0, 16.0, beta_fast=32.0, beta_slow=1.0),
    "emu3": {"vocabulary_map": {"<image>": 510, "<|extra_200|>": 505}},
    "ernie4_5_vl_moe": {"pixel_hidden_size": 1280, "spatial_conv_size": 2, "temporal_conv_size": 2},
    "exaone4": _llama3(1e6),
    "gemma2": {"hidden_act": "gelu_pytorch_tanh"},
    "gemma3_text": _by_layer_type(_rope("default", 10000.0), _rope("linear", 1e6, factor=8.0)),
    "gemma4": {"vision_config": {}},
    "gemma4_text": {"final_logit_softcapping": 30.0, "enable_moe_block": True} | _GEMMA_EXPERTS,
    "gemma4_unified": {"vision_config": {}},
    "gemma4_unified_text": {
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "hidden_size_per_layer_input": 0,
    },
    "glm4_moe": _GLM_MOE,
    "glm4_moe_lite": {"topk_method": "noaux_tc", "first_k_dense_replace": 1},
    "glm4v_moe_text": _GLM_MOE,
    "glm4v_text": {"partial_rotary_factor": 0.5, "attention_bias": True},
    "glm_moe_dsa": _BIASED_ROUTER,
    "glm_ocr_text": {"partial_rotary_factor": 1.0},
    "granite4_vision": {"deepstack_layer_map": [[-1, 0]], "downsample_rate": "4/8"},
    "granitemoeshared": {"shared_intermediate_size": 1024},
    "hunyuan_v1_dense": _HUNYUAN,
    "hunyuan_v1_moe": _HUNYUAN
    | {"num_experts": 64, "moe_topk": 8, "num_shared_expert": 1, "use_mixed_mlp_moe": True},
    "hunyuan_vl_text": _rope("dynamic", 10000.0, alpha=1000.0, factor=1.0, mrope_section=[16] * 4),
    "hy_v3": {"first_k_dense_replace": 1, "route_norm": True, "qk_norm": True, "expert_hidden_dim": 1536},
    "llama": _llama3(500000.0) | {"attention_bias": True, "mlp_bias": True},
    "llama4_text": _llama3(500000.0) | {"interleave_moe_layer_step": 2},
    "longcat_flash": {"mla_scale_kv_lora": True, "mla_scale_q_lora": True, "zero_expert_type": "identity"},
    "lighton_ocr": {
        "vision_feature_layer": -1,
        "projector_hidden_act": "gelu",
        "multimodal_projector_bias": False,
    },
    "minicpm3": _longrope(16, factor=8.0),
    "minimax_m2": {"rotary_dim": 64, "partial_rotary_factor": 0.5, "scoring_func": "sigmoid"}
    | {"use_qk_norm": True, "use_routing_bias": True},
    "moss_transcribe_diarize_audio": {"scale_embedding": False},
    "olmo3": _by_layer_type(_rope("default", 500000.0), _yarn(500000.0, 8.0)),
    "phi3": _longrope(48) | {"sliding_window": 2047},
    "phimoe": _longrope(64, short_mscale=1.24, long_mscale=1.24)
    | {"attention_bias": True, "lm_head_bias": True, "original_max_position_embeddings": 4096},
    "qianfan_ocr": {
        "force_image_size": 448,
        "dynamic_image_size": True,
        "use_thumbnail": True,
        "select_layer": -1,
    }
    | {"min_dynamic_patch": 1, "max_dynamic_patch": 12, "ps_version": "v2"},
    "qwen2": _yarn(1e6),
    "qwen2_5_omni": {"enable_audio_output": False},
    "qwen3": _yarn(1e6),
    "qwen3_5_moe_text": _GATED_DELTA,
    "qwen3_5_text": _GATED_DELTA,
    "qwen3_moe": {"head_dim": 128, "norm_topk_prob": True},
    "qwen3_next": _GATED_DELTA,
    "qwen3_omni_moe": {"enable_audio_output": False},
    "qwen3_vl_moe_text": {"norm_topk_prob": True},
    "qwen4_exp_text": _GATED_DELTA
    | {"partial_rotary_factor": 0.25}
    | {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 128}
    | {"indexer_budget": 2048, "indexer_compress_ratio": 4},
    "stablelm": {"use_parallel_residual": True},
    "starcoder2": {"sliding_window": 4096},
}

# No published checkpoint of these shares keys and values between heads.
_FULL_HEADS = {"num_key_value_heads": 4}

#: Values that replace what the rules give.
TINY = {
    "cohere_compass_text": _BOTH_KINDS,
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "clip_qkv": 2.0, "rope_theta": 40000.0},
        "ffn_config": {"ffn_hidden_size": 128, "moe_num_experts": 8, "moe_top_k": 3},
    },
    "deepseek_v4": {"o_groups": 2},
    "dory": {"num_hidden_layers": 4, "n_input_layers": 1, "n_output_layers": 1},
    "dots3_note_text": {"swa_num_attention_heads": 4, "swa_num_key_value_heads": 4},
    "emu3_vqgan": {"base_channels": 32, "embed_dim": 4},
    "ernie4_5_vl_moe_text": {"moe_intermediate_size": [128, 64]},
    "flex_olmo": _FULL_HEADS,
    "gemma3n_audio": {"hidden_size": 128, "conf_num_attention_heads": 2},
    "gemma3n_text": {"num_hidden_layers": 4, "layer_types": [_SLIDING, _FULL] * 2, "num_kv_shared_layers": 2},
    "gemma3n_vision": {"model_args": {"channel_multiplier": 0.05}, "hidden_size": 2048},
    "glm4v_moe_text": {"use_qk_norm": False},
    "granitemoehybrid": {"num_hidden_layers": 2, "layer_types": [_LINEAR, _FULL]},
    "inkling2_loop_text": {"num_hidden_layers": 6, "n_layers_per_attn_res_block": 2}
    | {"loop_layer_index_start": 2, "loop_layer_index_end": 4},
    "jais2": _FULL_HEADS,
    "laguna": _BOTH_KINDS | {"num_attention_heads_per_layer": [6, 4]},
    "lfm2": _ATTENTION_AND_CONVOLUTION,
    "lfm2_moe": _ATTENTION_AND_CONVOLUTION,
    "mamba2": {"num_heads": 8, "hidden_size": 256},
    "mellum": _BOTH_KINDS,
    "mimo_v2_flash": {
        **_BIASED_ROUTER,
        **{"hybrid_layer_pattern": [0, 1], "moe_layer_freq": [0, 1], "layernorm_epsilon": 1e-5},
        **{
            "swa_num_attention_heads": 4,
            "swa_num_key_value_heads": 4,
            "swa_head_dim": 192,
            "swa_v_head_dim": 128,
        },
        **{"sliding_window_size": 23, "add_swa_attention_sink_bias": True, "num_hidden_layers": 2},
    },
    "minimax_m3_vl_text": {"num_hidden_layers": 2, "layer_types": [_FULL, "minimax_m3_sparse"]},
    "mllama_text_model": {"num_hidden_layers": 3, "cross_attention_layers": [1]},
    "molmo2_adapter": {"vision_feature_layer": [1, 0]},
    "molmo3_adapter": {"vision_feature_layer": [1, 0]},
    "muse_glimmer": {"out_hidden_size": 768},
    "muse_spark_audio": {"num_hidden_layers": 4, "hidden_sizes": [32] * 4},
    "olmo": _FULL_HEADS,
    "olmoe": _FULL_HEADS,
    "phi": _FULL_HEADS | {"qk_layernorm": False},
    "zamba2": _FULL_HEADS | {"num_hidden_layers": 2, "layers_block_type": [_LINEAR, "hybrid"]},
}

# transformers saves these towers without a level that published checkpoints have.
_VISION_MODEL = {r"vision_tower\.(?!vision_model)": "vision_tower.vision_model."}

#: Where transformers saves tensors under other names than the published ones: a pattern and its replacement.
#: The key is the type of the model or of its vision tower.
RENAMED = {
    "clip_vision_model": _VISION_MODEL,
    "kimi_k25": {r"^language_model\.model\.blocks\.": "language_model.model.layers."},
    "qianfan_ocr": {r"^language_model\.model\.encoder\.": "language_model.model."},
    "qwen2_5_omni_thinker": {"^": "thinker."},
    "qwen3_omni_moe_thinker": {"^": "thinker."},
    "siglip2_vision_model": _VISION_MODEL,
    "siglip_vision_model": _VISION_MODEL,
}
