"""Tiny models that embed, classify or give a reward."""

import numpy as np

from tests.engines.harness.checks import reference
from tests.engines.harness.models import architectures, custom_checkpoint
from tests.engines.harness.models.architectures import HIDDEN, base_config
from tests.engines.harness.models.tokenizer import VOCABULARY_SIZE
from tests.engines.harness.models.weights import Weights


def _labels(count):
    return {"id2label": {str(index): f"label {index}" for index in range(count)}}


def decoder_classifier(labels):
    config, weights = architectures.qwen3()
    del weights["lm_head.weight"]
    weights.linear("score", labels, HIDDEN)
    config |= {"architectures": ["Qwen3ForSequenceClassification"], "pad_token_id": 0, **_labels(labels)}
    return custom_checkpoint("classifier", config, weights)


def reward_model():
    """Returns Qwen2's reward model, which transformers lacks, and a function for a prompt's reward."""
    config, weights = architectures.qwen2()
    base = custom_checkpoint("rewarded", config, weights)
    weights.linear("score.0", HIDDEN, HIDDEN, bias=True)
    weights.linear("score.2", 1, HIDDEN, bias=True)

    def layer(x, name):
        return weights[f"{name}.weight"].astype(np.float32) @ x + weights[f"{name}.bias"]

    def reward(prompt):
        return layer(layer(reference.pooled(base, prompt)[-1], "score.0").clip(min=0), "score.2")[0]

    return custom_checkpoint("reward", config | {"architectures": ["Qwen2ForRewardModel"]}, weights), reward


def _encoder_config(architecture, model_type, labels, **fields):
    sizes = {"num_attention_heads": 4, "max_position_embeddings": 512, "pad_token_id": 0}
    config = base_config(architecture, model_type, **sizes, **_labels(labels or 2), **fields)
    return {key: value for key, value in config.items() if not key.startswith(("rope", "rms", "num_key"))}


def bert(labels=0, is_roberta=False):
    """An encoder for embeddings or, with labels, for classification and reranking."""
    stem, model_type, prefix = (
        ("XLMRoberta", "xlm-roberta", "roberta.") if is_roberta else ("Bert", "bert", "bert.")
    )
    architecture, prefix = (f"{stem}ForSequenceClassification", prefix) if labels else (f"{stem}Model", "")
    fields = {"hidden_act": "gelu", "layer_norm_eps": 1e-12, "position_embedding_type": "absolute"}
    config = _encoder_config(architecture, model_type, labels, type_vocab_size=2, **fields)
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
    has_own_head = labels and is_roberta
    weights.linear("classifier.dense" if has_own_head else f"{prefix}pooler.dense", HIDDEN, HIDDEN, bias=True)
    if labels:
        weights.linear("classifier.out_proj" if has_own_head else "classifier", labels, HIDDEN, bias=True)
    return custom_checkpoint("encoder", config, weights)


def embedding_gemma():
    """Its first layer has a window, and its heads share their keys."""
    fields = {"head_dim": 128, "query_pre_attn_scalar": 128, "rope_local_base_freq": 10000.0}
    fields |= {"sliding_window": 48, "layer_types": ["sliding_attention", "full_attention"]}
    config = base_config("Gemma3TextModel", "gemma3_text", use_bidirectional_attention=True, **fields)
    config, weights = architectures.dense(config, head_norms=True)
    for layer in ("model.layers.0", "model.layers.1"):
        for norm in ("pre_feedforward_layernorm", "post_feedforward_layernorm"):
            weights.norm(f"{layer}.{norm}", HIDDEN)
    del weights["lm_head.weight"], config["hidden_act"]
    # Gemma adds 1 to the weight of a norm.
    tensors = {name.removeprefix("model."): x - 1 if "norm" in name else x for name, x in weights.items()}
    return custom_checkpoint("encoder", config, tensors)
