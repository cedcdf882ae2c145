"""Pangu Pro MoE in plain torch and float32, from the checkpoint's files."""

import json
from pathlib import Path


def logprobs(llm, model, tokens):
    """Runs in the engine's process, where torch is sure to import."""
    import torch
    from safetensors.torch import load_file

    config = json.loads(Path(model, "config.json").read_text())
    weights = {name: value.float() for name, value in load_file(f"{model}/model.safetensors").items()}
    size = config["hidden_size"] // config["num_attention_heads"]
    angles = torch.arange(len(tokens))[:, None] / config["rope_theta"] ** (torch.arange(0, size, 2) / size)

    def linear(name, x):
        return x @ weights[f"{name}.weight"].T + weights.get(f"{name}.bias", 0)

    def norm(name, x):
        return (
            x
            / (x.square().mean(-1, keepdim=True) + config["rms_norm_eps"]).sqrt()
            * weights[f"{name}.weight"]
        )

    def gated(name, x):
        inner = torch.nn.functional.silu(linear(f"{name}.gate_proj", x)) * linear(f"{name}.up_proj", x)
        return linear(f"{name}.down_proj", inner)

    def rotate(x):
        a, b = x.chunk(2, -1)
        return torch.cat((a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin()), -1)

    def attention(name, x):
        q, k, v = (linear(f"{name}.{p}_proj", x).unflatten(1, (-1, size)).transpose(0, 1) for p in "qkv")
        attend = torch.nn.functional.scaled_dot_product_attention
        mixed = attend(rotate(q), rotate(k), v, is_causal=True, enable_gqa=True)
        return linear(f"{name}.o_proj", mixed.transpose(0, 1).flatten(1))

    def mixture(name, x):
        scores, total = linear(f"{name}.gate", x).softmax(-1), gated(f"{name}.shared_expert", x)
        group = config["num_experts"] // config["num_experts_per_tok"]
        for expert in range(config["num_experts"]):
            rivals = scores[:, expert // group * group :][:, :group]
            chosen = scores[:, expert] == rivals.amax(-1)
            weight = chosen * scores[:, expert] * weights[f"{name}.router_scale"][0, expert]
            total += weight[:, None] * gated(f"{name}.experts.{expert}", x)
        return total

    x = weights["model.embed_tokens.weight"][tokens]
    for layer in (f"model.layers.{index}" for index in range(config["num_hidden_layers"])):
        x = x + attention(f"{layer}.self_attn", norm(f"{layer}.input_layernorm", x))
        x = x + mixture(f"{layer}.mlp", norm(f"{layer}.post_attention_layernorm", x))
    return linear("lm_head", norm("model.norm", x)).log_softmax(-1).numpy()
