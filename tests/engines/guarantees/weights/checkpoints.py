"""Tiny checkpoints that are faulty, or good in an unusual way."""

from dataclasses import replace

import numpy as np

from tests.engines.harness.models import architectures, custom_checkpoint, quantised
from tests.engines.harness.text import random_prompt

PROMPT = random_prompt(20, "weights")


def without(family, *names, **fields):
    config, weights, *files = (architectures.ARCHITECTURES | quantised.QUANTISED)[family]()
    for name in names:
        del weights[name]
    return custom_checkpoint("without", config | fields, weights, *files)


def with_extra(name, size):
    config, weights = architectures.qwen3()
    weights.random(name, size, deviation=0.2)
    return custom_checkpoint("with_extra", config, weights)


def own_head():
    """Qwen3 under a config that says that its head is the embedding."""
    return without("qwen3", tie_word_embeddings=True)


def with_padding_token():
    """Qwen3, whose padding token is the last of `PROMPT`."""
    return without("qwen3", pad_token_id=PROMPT[-1])


def unusual():
    """Qwen3 with all of the above, a layer more than its config says, and the buffers of an old file."""
    config, _ = architectures.qwen3()
    _, weights = architectures.dense(config | {"num_hidden_layers": 3}, head_norms=True)
    weights["model.layers.0.self_attn.rotary_emb.inv_freq"] = np.ones(64, np.float32)
    fields = {"tie_word_embeddings": True, "pad_token_id": PROMPT[-1]}
    return custom_checkpoint("unusual", config | fields, weights)


def tied(*, repeats_embedding):
    config, weights = architectures.qwen3()
    del weights["lm_head.weight"]
    if repeats_embedding:
        weights["lm_head.weight"] = weights["model.embed_tokens.weight"]
    return custom_checkpoint("tied", config | {"tie_word_embeddings": True}, weights)


def as_bin(model, folder):
    """Copies a checkpoint into the folder, with its tensors in torch's own format."""
    import shutil

    import torch
    from safetensors.torch import load_file

    shutil.copytree(model, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    torch.save(load_file(f"{model}/model.safetensors"), folder / "pytorch_model.bin")
    return str(folder)


def smoothed():
    """The ModelSlim checkpoint after asymmetric smoothing, which leaves the model's function as it is."""
    return custom_checkpoint("smoothed", *replace(quantised.QUANTISED["modelslim"], smoothed=True)())
