"""vLLM's settings for the drafters, LoRA adapters, and models that pool."""

import json
from functools import cache
from pathlib import Path

from tests.engines.harness.models import architectures, custom_checkpoint
from tests.engines.harness.models.architectures import HIDDEN, base_config
from tests.engines.harness.models.drafters.separate import drafter, predictable
from tests.engines.harness.models.tokenizer import VOCABULARY_SIZE
from tests.engines.harness.models.weights import Weights

__all__ = ["ALL_PROJECTIONS", "adapter", "bert", "decoder_classifier", "predictable", "speculation"]


def speculation(method, drafts, **more):
    """Returns a `speculative_config` for the model `predictable()`."""
    source = (
        {"prompt_lookup_min": 1, "prompt_lookup_max": 3} if method == "ngram" else {"model": drafter(method)}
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
