"""Each function gives a config, its weights and perhaps more files. Every model splits over two ranks."""

import numpy as np

from tests.engines.harness.models.tokenizer import (
    CHAT_TEMPLATE,
    SPECIAL_IDS,
    VOCABULARY_SIZE,
    tokenizer_files,
)
from tests.engines.harness.models.weights import Weights, to_16_bits

HIDDEN = 256


def base_config(architecture, model_type, **fields):
    return {
        "architectures": [architecture],
        "model_type": model_type,
        "torch_dtype": "float16",
        "vocab_size": VOCABULARY_SIZE,
        "hidden_size": HIDDEN,
        "intermediate_size": 512,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-6,
        "rope_theta": 10000.0,
        "max_position_embeddings": 2048,
        "tie_word_embeddings": False,
        "bos_token_id": SPECIAL_IDS["<|endoftext|>"],
        "eos_token_id": SPECIAL_IDS["<|im_end|>"],
    } | fields


def dense(config, **attention):
    weights = Weights()
    for layer in weights.decoder(config):
        weights.attention(f"{layer}.self_attn", config, **attention)
        bias = config.get("mlp_bias", False)
        weights.gated(f"{layer}.mlp", config["hidden_size"], config["intermediate_size"], bias=bias)
    return config, weights


def llama():
    config = base_config("LlamaForCausalLM", "llama", hidden_size=512, head_dim=128, attention_bias=True)
    return dense(config, qkv_bias=True, output_bias=True)


def qwen2():
    return dense(base_config("Qwen2ForCausalLM", "qwen2"), qkv_bias=True)


def qwen3():
    return dense(base_config("Qwen3ForCausalLM", "qwen3", head_dim=128), head_norms=True)


def mistral():
    return dense(base_config("MistralForCausalLM", "mistral", head_dim=128, sliding_window=48))


def qwen3_moe(inner=128):
    experts = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": inner}
    layout = {"norm_topk_prob": True, "decoder_sparse_step": 1, "mlp_only_layers": []}
    config = base_config("Qwen3MoeForCausalLM", "qwen3_moe", head_dim=128, **experts, **layout)
    weights = Weights()
    for layer in weights.decoder(config):
        weights.attention(f"{layer}.self_attn", config, head_norms=True)
        add_experts(weights, f"{layer}.mlp", count=8, inner=inner)
    return config, weights


def mixtral(inner=128):
    experts = {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": inner}
    heads = {"hidden_size": 512, "head_dim": 128, "sliding_window": None}
    config = base_config("MixtralForCausalLM", "mixtral", **experts, **heads)
    weights = Weights()
    for layer in weights.decoder(config):
        weights.attention(f"{layer}.self_attn", config)
        add_experts(weights, f"{layer}.block_sparse_moe", 4, 512, inner, parts=("w1", "w3", "w2"))
    return config, weights


def add_experts(weights, name, count, hidden=HIDDEN, inner=128, **names):
    weights.linear(f"{name}.gate", count, hidden, gain=2.0)
    for expert in range(count):
        weights.gated(f"{name}.experts.{expert}", hidden, inner, **names)


def deepseek_v2():
    routing = {"topk_method": "group_limited_greedy", "scoring_func": "softmax", "norm_topk_prob": False}
    return deepseek("DeepseekV2ForCausalLM", "deepseek_v2", q_lora_rank=None, **routing)


def deepseek_v3(inner=128):
    routing = {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "norm_topk_prob": True}
    return deepseek("DeepseekV3ForCausalLM", "deepseek_v3", inner, q_lora_rank=128, **routing)


def deepseek_mtp(inner=128):
    """DeepSeek-V3 with an MTP layer that guesses from the last token.

    The layers are turned down, so that the next token depends mostly, but not only, on the last one.
    """
    config, weights = deepseek_v3(inner)
    layer = f"model.layers.{config['num_hidden_layers']}"
    add_latent_attention(weights, f"{layer}.self_attn", config)
    add_deepseek_experts(weights, f"{layer}.mlp", config)
    for name in weights:
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            weights[name] = to_16_bits(weights[name] * (0.02 if layer in name else 0.15))
    for norm in ("enorm", "hnorm", "input_layernorm", "post_attention_layernorm"):
        weights[f"{layer}.{norm}.weight"] = np.ones(HIDDEN, np.float16)
    weights[f"{layer}.eh_proj.weight"] = np.eye(HIDDEN, 2 * HIDDEN, dtype=np.float16)
    weights[f"{layer}.embed_tokens.weight"] = weights["model.embed_tokens.weight"]
    weights[f"{layer}.shared_head.norm.weight"] = weights["model.norm.weight"]
    weights[f"{layer}.shared_head.head.weight"] = weights["lm_head.weight"]
    return config | {"num_nextn_predict_layers": 1}, weights


def deepseek(architecture, model_type, inner=128, **fields):
    yarn = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
    config = base_config(
        architecture,
        model_type,
        num_key_value_heads=4,
        kv_lora_rank=512,
        qk_rope_head_dim=64,
        qk_nope_head_dim=128,
        v_head_dim=128,
        attention_bias=False,
        rope_scaling=yarn | {"beta_fast": 32.0, "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0},
        first_k_dense_replace=1,
        moe_layer_freq=1,
        n_routed_experts=16,
        n_shared_experts=1,
        num_experts_per_tok=3,
        n_group=4,
        topk_group=2,
        routed_scaling_factor=1.5,
        moe_intermediate_size=inner,
        **fields,
    )
    weights = Weights()
    first, second = weights.decoder(config)
    add_latent_attention(weights, f"{first}.self_attn", config)
    weights.gated(f"{first}.mlp", HIDDEN, config["intermediate_size"])
    add_latent_attention(weights, f"{second}.self_attn", config)
    add_deepseek_experts(weights, f"{second}.mlp", config)
    return config, weights


def add_latent_attention(weights, name, config):
    heads, latent, rank = config["num_attention_heads"], config["kv_lora_rank"], config["q_lora_rank"]
    rotated, plain, value = config["qk_rope_head_dim"], config["qk_nope_head_dim"], config["v_head_dim"]
    if rank:
        weights.linear(f"{name}.q_a_proj", rank, HIDDEN)
        weights.norm(f"{name}.q_a_layernorm", rank)
    query = f"{name}.q_b_proj" if rank else f"{name}.q_proj"
    weights.linear(query, heads * (plain + rotated), rank or HIDDEN, gain=2.0)
    weights.linear(f"{name}.kv_a_proj_with_mqa", latent + rotated, HIDDEN)
    weights.norm(f"{name}.kv_a_layernorm", latent)
    weights.linear(f"{name}.kv_b_proj", heads * (plain + value), latent)
    weights.linear(f"{name}.o_proj", HIDDEN, heads * value, gain=3.0)


def add_deepseek_experts(weights, name, config):
    add_experts(weights, name, config["n_routed_experts"], inner=config["moe_intermediate_size"])
    weights.gated(f"{name}.shared_experts", HIDDEN, config["moe_intermediate_size"])
    if config["topk_method"] == "noaux_tc":
        weights.random(f"{name}.gate.e_score_correction_bias", config["n_routed_experts"], deviation=0.2)


TOWER = 160  # two heads of 80, the head size of the published towers
PATCHES = {"patch_size": 14, "temporal_patch_size": 2}


def qwen2_vl():
    tower = {"embed_dim": TOWER, "hidden_size": HIDDEN, "mlp_ratio": 2, "hidden_act": "quick_gelu"}
    config, weights, files = vision("Qwen2VL", "qwen2_vl", tower, norm_bias=True)
    for block in ("visual.blocks.0", "visual.blocks.1"):
        weights.linear(f"{block}.mlp.fc1", 2 * TOWER, TOWER, bias=True)
        weights.linear(f"{block}.mlp.fc2", TOWER, 2 * TOWER, bias=True)
    return config, weights, files


def qwen2_5_vl():
    tower = {"hidden_size": TOWER, "out_hidden_size": HIDDEN, "intermediate_size": 256, "hidden_act": "silu"}
    windows = {"window_size": 56, "fullatt_block_indexes": [1], "tokens_per_second": 2}
    config, weights, files = vision("Qwen2_5_VL", "qwen2_5_vl", tower | windows, norm_bias=False)
    for block in ("visual.blocks.0", "visual.blocks.1"):
        weights.gated(f"{block}.mlp", TOWER, 256, bias=True)
    return config, weights, files


def vision(family, model_type, tower, norm_bias):
    config = base_config(
        f"{family}ForConditionalGeneration",
        model_type,
        num_attention_heads=2,
        rope_scaling={"type": "mrope", "mrope_section": [16, 24, 24]},
        vision_config={"depth": 2, "num_heads": 2, "in_chans": 3, "spatial_merge_size": 2} | PATCHES | tower,
        vision_start_token_id=SPECIAL_IDS["<|vision_start|>"],
        vision_end_token_id=SPECIAL_IDS["<|vision_end|>"],
        image_token_id=SPECIAL_IDS["<|image_pad|>"],
        video_token_id=SPECIAL_IDS["<|video_pad|>"],
    )
    _, weights = dense(config, qkv_bias=True)
    weights.random("visual.patch_embed.proj.weight", TOWER, 3, 2, 14, 14, deviation=0.03)
    for block in ("visual.blocks.0", "visual.blocks.1"):
        weights.norm(f"{block}.norm1", TOWER, norm_bias)
        weights.norm(f"{block}.norm2", TOWER, norm_bias)
        weights.linear(f"{block}.attn.qkv", 3 * TOWER, TOWER, bias=True, gain=1.2)
        weights.linear(f"{block}.attn.proj", TOWER, TOWER, bias=True)
    weights.norm("visual.merger.ln_q", TOWER, norm_bias)
    weights.linear("visual.merger.mlp.0", 4 * TOWER, 4 * TOWER, bias=True)
    weights.linear("visual.merger.mlp.2", HIDDEN, 4 * TOWER, bias=True)
    preprocessor = PATCHES | {
        "image_processor_type": "Qwen2VLImageProcessor",
        "processor_class": f"{family}Processor",
        "merge_size": 2,
        "min_pixels": 56 * 56,
        "max_pixels": 224 * 224,
        "image_mean": [0.5, 0.5, 0.5],
        "image_std": [0.25, 0.25, 0.25],
    }
    pad = "{{ '<|video_pad|>' if 'video' in content['type'] else '<|image_pad|>' }}"
    template = {"chat_template": CHAT_TEMPLATE.replace("<|image_pad|>", pad)}
    files = {
        "preprocessor_config.json": preprocessor,
        "chat_template.json": template,
        "tokenizer_config.json": tokenizer_files()["tokenizer_config.json"] | template,
    }
    return config, weights, files


ARCHITECTURES = {
    make.__name__: make
    for make in (
        *(llama, qwen2, qwen3, mistral),
        *(qwen3_moe, mixtral, deepseek_v2, deepseek_v3),
        *(qwen2_vl, qwen2_5_vl),
    )
}
