"""Drafters that are really accepted, LoRA adapters, and models that pool."""

import json
from functools import cache
from pathlib import Path

import numpy as np

from tests.engines.harness.models import architectures, custom_checkpoint
from tests.engines.harness.models.architectures import HIDDEN, base_config
from tests.engines.harness.models.tokenizer import ANSWER_IDS, VOCABULARY_SIZE
from tests.engines.harness.models.weights import Weights, to_16_bits

HEAD = 128
MASK_TOKEN = 7
_DRAFTER = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": HEAD}
_IDENTITY = np.eye(HIDDEN, dtype=np.float32)


def damped(context_weight):
    config, weights = architectures.qwen3()
    for name in weights:
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            weights[name] = to_16_bits(weights[name] * context_weight)
    return config, weights


@cache
def predictable(context_weight=0.08):
    """A model whose next token depends mostly, but not only, on the last one."""
    return custom_checkpoint("predictable", *damped(context_weight))


def _layer(name, inputs=HIDDEN, **projections):
    """A layer that does nothing but what `projections` make its attention do."""
    weights = {f"{name}.mlp.{part}_proj.weight": np.zeros((512, HIDDEN)) for part in ("gate", "up")}
    weights[f"{name}.mlp.down_proj.weight"] = np.zeros((HIDDEN, 512))
    for part in "qkvo":
        zeros = np.zeros((HIDDEN, HIDDEN if part == "o" else inputs))
        weights[f"{name}.self_attn.{part}_proj.weight"] = projections.get(part, zeros)
    return weights | {f"{name}.post_attention_layernorm.weight": np.ones(HIDDEN)}


def _save(config, weights):
    return custom_checkpoint(
        "drafter", config, {name: to_16_bits(np.ascontiguousarray(x)) for name, x in weights.items()}
    )


def eagle():
    """It guesses from the last token's embedding."""
    final_norm = np.diag(damped(1)[1]["model.norm.weight"])
    weights = _layer("layers.0") | {"fc.weight": np.hstack([final_norm, 0 * _IDENTITY])}
    return _save(base_config("LlamaForCausalLM", "llama", **_DRAFTER), weights)


def eagle3():
    """Each token attends to itself in the cache, so its drafts are right only if slots and lengths are."""
    target = damped(1)[1]
    of_embedding = np.hstack([_IDENTITY, 0 * _IDENTITY])
    sharp = 3 * of_embedding * (np.arange(2 * HIDDEN) > 0)
    weights = _layer("midlayer", 2 * HIDDEN, q=sharp, k=sharp, v=of_embedding, o=30 * _IDENTITY)
    weights |= {f"midlayer.{norm}.weight": np.ones(HIDDEN) for norm in ("input_layernorm", "hidden_norm")}
    weights |= {"fc.weight": np.zeros((HIDDEN, 2 * HIDDEN)), "norm.weight": target["model.norm.weight"]}
    layers = {
        "eagle_aux_hidden_state_layer_ids": [0, 1],
        "num_aux_hidden_states": 2,
        "draft_vocab_size": VOCABULARY_SIZE,
    }
    config = base_config("LlamaForCausalLMEagle3", "llama", norm_before_residual=True, **_DRAFTER, **layers)
    return _save(config, weights | {"lm_head.weight": target["lm_head.weight"]})


def dflash():
    """Each mask attends to the place two before it, and guesses two tokens on from there.

    So its first draft comes from the target's hidden states in the cache, and its second from the query.
    """
    target = {name: value.astype(np.float32) for name, value in damped(1)[1].items()}
    embeddings = target["model.embed_tokens.weight"]
    normed = embeddings / np.sqrt((embeddings**2).mean(1, keepdims=True))
    following = ((normed * target["model.norm.weight"]) @ target["lm_head.weight"].T).argmax(1)
    answers = list(ANSWER_IDS)
    one_step = np.linalg.lstsq(normed[answers], embeddings[following[answers]], rcond=None)[0].T
    weights = _layer("layers.0", v=_IDENTITY, o=30 * one_step)
    angles, attention = 2 * 10000.0 ** (-np.arange(0, HEAD, 2) / HEAD), "layers.0.self_attn"
    weights[f"{attention}.q_proj.bias"] = np.tile([*np.cos(0 * angles), *np.sin(0 * angles)], 2)
    weights[f"{attention}.k_proj.bias"] = np.tile([*np.cos(angles), *np.sin(angles)], 2)
    weights |= {f"{attention}.{part}_proj.bias": np.zeros(HIDDEN) for part in "vo"}
    weights |= {f"{attention}.{part}_norm.weight": np.full(HEAD, 6) for part in "qk"}
    weights |= {f"{norm}.weight": np.ones(HIDDEN) for norm in ("layers.0.input_layernorm", "hidden_norm")}
    weights |= {"fc.weight": _IDENTITY, "norm.weight": target["model.norm.weight"]}
    settings = {
        "dflash_config": {"mask_token_id": MASK_TOKEN, "target_layer_ids": [0]},
        "attention_bias": True,
    }
    return _save(base_config("DFlashDraftModel", "qwen3", **_DRAFTER, **settings), weights)


def speculation(method, drafts, **more):
    """Returns a `speculative_config` for the model `predictable()`."""
    drafters = {"eagle": eagle, "eagle3": eagle3, "dflash": dflash, "draft_model": lambda: predictable(0.04)}
    source = (
        {"prompt_lookup_min": 1, "prompt_lookup_max": 3}
        if method == "ngram"
        else {"model": drafters[method]()}
    )
    return {"method": method, "num_speculative_tokens": drafts, **source, **more}


_SHAPES = {
    "self_attn.q_proj": (512, HIDDEN),
    "self_attn.k_proj": (256, HIDDEN),
    "self_attn.v_proj": (256, HIDDEN),
    "self_attn.o_proj": (HIDDEN, 512),
    "mlp.gate_proj": (512, HIDDEN),
    "mlp.up_proj": (512, HIDDEN),
    "mlp.down_proj": (HIDDEN, 512),
}
ALL_PROJECTIONS = tuple(name.partition(".")[2] for name in _SHAPES)


@cache
def adapter(base, rank, modules=ALL_PROJECTIONS):
    """A LoRA adapter in PEFT's form, for a model of Qwen3's shape. The reference takes it for a model."""
    shapes = {f"model.layers.{layer}.{name}": shape for layer in (0, 1) for name, shape in _SHAPES.items()}
    weights = Weights()
    for name, (outputs, inputs) in (shapes | {"lm_head": (VOCABULARY_SIZE, HIDDEN)}).items():
        if name.endswith(modules):
            weights.linear(f"base_model.model.{name}.lora_A", rank, inputs)
            weights.random(
                f"base_model.model.{name}.lora_B.weight", outputs, rank, deviation=0.15 / rank**0.5
            )
    settings = {"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank, "target_modules": list(modules)}
    files = {"adapter_config.json": settings | {"base_model_name_or_path": base}}
    config = json.loads((Path(base) / "config.json").read_text())
    return custom_checkpoint("adapter", config, weights, files, weights_file="adapter_model.safetensors")


def decoder_classifier(labels):
    config, weights = architectures.qwen3()
    del weights["lm_head.weight"]
    weights.linear("score", labels, HIDDEN)
    config |= {"architectures": ["Qwen3ForSequenceClassification"], "pad_token_id": 0, **_labels(labels)}
    return custom_checkpoint("classifier", config, weights)


def bert(labels=0):
    """An encoder for embeddings or, with labels, for classification and reranking."""
    architecture, prefix = ("BertForSequenceClassification", "bert.") if labels else ("BertModel", "")
    config = base_config(architecture, "bert", hidden_act="gelu", num_attention_heads=2, type_vocab_size=2)
    config |= {
        "max_position_embeddings": 512,
        "layer_norm_eps": 1e-12,
        "pad_token_id": 0,
        **_labels(labels or 2),
    }
    del config["rope_theta"], config["rms_norm_eps"]
    weights = Weights()
    for kind, rows in (("word", VOCABULARY_SIZE), ("position", 512), ("token_type", 2)):
        weights.random(f"{prefix}embeddings.{kind}_embeddings.weight", rows, HIDDEN, deviation=1.0)
    weights.norm(f"{prefix}embeddings.LayerNorm", HIDDEN, bias=True)
    for layer in (f"{prefix}encoder.layer.0", f"{prefix}encoder.layer.1"):
        for part in ("self.query", "self.key", "self.value", "output.dense"):
            weights.linear(f"{layer}.attention.{part}", HIDDEN, HIDDEN, bias=True, gain=1.5)
        weights.linear(f"{layer}.intermediate.dense", 512, HIDDEN, bias=True)
        weights.linear(f"{layer}.output.dense", HIDDEN, 512, bias=True)
        for norm in ("attention.output", "output"):
            weights.norm(f"{layer}.{norm}.LayerNorm", HIDDEN, bias=True)
    weights.linear(f"{prefix}pooler.dense", HIDDEN, HIDDEN, bias=True)
    if labels:
        weights.linear("classifier", labels, HIDDEN, bias=True)
    return custom_checkpoint("bert", config, weights)


def _labels(count):
    return {"id2label": {str(index): f"label {index}" for index in range(count)}}
