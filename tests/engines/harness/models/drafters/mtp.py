"""MTP modules for each family that has them. A module is a copy of the model's last layer."""

import json
import re
import shutil
from pathlib import Path

from tests.engines.harness.models import architectures, custom_checkpoint
from tests.engines.survey.models import Checkpoint, tiny_checkpoint

# What a checkpoint calls a module's layer, its two input norms, its projection and its final norm.
_AFTER = "{layers}.{last_plus}"
LIKE_DEEPSEEK = [_AFTER, *(f"{_AFTER}.{name}" for name in ("enorm", "hnorm", "eh_proj", "shared_head.norm"))]
LIKE_EXAONE = [
    "mtp.layers.{index}",
    "mtp.pre_fc_norm_embedding",
    "mtp.pre_fc_norm_hidden",
    "mtp.fc",
    "mtp.norm",
]
NAMES = {
    "DeepseekV3ForCausalLM": LIKE_DEEPSEEK,
    "GlmMoeDsaForCausalLM": LIKE_DEEPSEEK,
    "Glm4MoeForCausalLM": LIKE_DEEPSEEK,
    "Glm4MoeLiteForCausalLM": LIKE_DEEPSEEK,
    "GlmOcrForConditionalGeneration": LIKE_DEEPSEEK,
    "HYV3ForCausalLM": [*LIKE_DEEPSEEK[:4], f"{_AFTER}.final_layernorm"],
    "Ernie4_5_MoeForCausalLM": [
        f"model.mtp_{name}.0" for name in ("block", "emb_norm", "hidden_norm", "linear_proj")
    ],
    "ExaoneMoeForCausalLM": LIKE_EXAONE,
    "Exaone4_5_ForConditionalGeneration": LIKE_EXAONE,
    "LongcatFlashForCausalLM": [
        *(f"model.mtp.layers.0{name}" for name in ("", ".enorm.m", ".hnorm.m", ".eh_proj")),
        "model.mtp.norm",
    ],
}
# These families' modules have a dense MLP, like their first layer.
DENSE = ("Ernie4_5_MoeForCausalLM", "ExaoneMoeForCausalLM")
# What a layer adds to the residual. Turned down, the next token depends mostly on the last one.
ADDED = re.compile(r"(o_proj|down_proj|post_(self_attn|mlp|feedforward)_layernorm)(\.weight)?$")


def module(architecture, weights, config, index):
    """Returns the tensors of a module that guesses from the last token's embedding."""
    import torch

    hidden, count = config["hidden_size"], config.get("num_layers") or config["num_hidden_layers"]
    embedding = next(name for name in weights if name.endswith("embed_tokens.weight"))
    decoder = embedding.removesuffix(".embed_tokens.weight")
    places = {"layers": f"{decoder}.layers", "last_plus": count + index, "index": index}
    names = NAMES.get(architecture, LIKE_DEEPSEEK)
    layer, *others = (name.format(**places) for name in names)
    source = f"{decoder}.layers.{0 if architecture in DENSE else count - 1}."
    parts = {name.removeprefix(source): x for name, x in weights.items() if name.startswith(source)}
    if architecture == "LongcatFlashForCausalLM":
        # Its layers are double, and a module is one dense half.
        halves = {name.replace(".0.", "."): x for name, x in parts.items() if re.match(r"\w+\.0\.", name)}
        parts = {name.replace("mlps.", "transformer_layer.mlp."): x for name, x in halves.items()}
    tensors = {f"{layer}.{name}": x for name, x in parts.items()}
    values = (
        torch.ones(hidden),
        torch.ones(hidden),
        torch.eye(hidden, 2 * hidden),
        weights[f"{decoder}.norm.weight"],
    )
    tensors |= {f"{name}.weight": x for name, x in zip(others, values, strict=False)}
    if names is LIKE_DEEPSEEK:
        tensors[f"{layer}.embed_tokens.weight"] = weights[embedding]
        tensors[f"{layer}.shared_head.head.weight"] = weights.get("lm_head.weight", weights[embedding])
    if architecture == "LongcatFlashForCausalLM":
        tensors["model.mtp.embed_tokens.weight"] = weights[embedding]
    return tensors


def checkpoints(architecture, modules, folder):
    """Returns the model for transformers, and the same with its modules."""
    from safetensors.torch import load_file, save_file

    source = tiny_checkpoint(architecture)
    weights, config = load_file(Path(source.folder, "model.safetensors")), source.config
    # One adds this norm's result itself, and the other through its experts that do nothing.
    adds_norm = architecture in ("Exaone4_5_ForConditionalGeneration", "LongcatFlashForCausalLM")
    for name in weights:
        if ADDED.search(name) or (adds_norm and "post_attention_layernorm" in name):
            weights[name] = weights[name] * 0.004
    plain, drafting = (shutil.copytree(source.folder, folder / name) for name in ("a", "b"))
    save_file(weights, plain / "model.safetensors", {"format": "pt"})
    text = config.get("text_config", config)
    for index in range(modules):
        weights |= {name: x.clone() for name, x in module(architecture, weights, text, index).items()}
    save_file(weights, drafting / "model.safetensors", {"format": "pt"})
    config["num_nextn_predict_layers"] = text["num_nextn_predict_layers"] = modules
    config["vocab_size"] = text["vocab_size"]
    (drafting / "config.json").write_text(json.dumps(config))
    return Checkpoint(str(plain), source.model_class), str(drafting)


def deepseek():
    """A model whose MTP layer guesses from the last token, and the same model without the layer."""
    config, weights = architectures.deepseek_mtp()
    with_layer = custom_checkpoint("mtp", config, weights)
    del config["num_nextn_predict_layers"]
    plain = {name: x for name, x in weights.items() if f"layers.{config['num_hidden_layers']}" not in name}
    return with_layer, custom_checkpoint("mtp_plain", config, plain)
