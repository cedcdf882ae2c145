"""Tiny checkpoints that are faulty, or good in an unusual way."""

import numpy as np

from tests.engines.harness.models import architectures, custom_checkpoint, quantised
from tests.engines.harness.models.weights import Weights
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
    """The ModelSlim checkpoint after asymmetric smoothing, which leaves the function of the model as it is.

    The input of each projection is shifted by a bias before it, and its own bias takes the shift out again.
    """
    config, weights, files = quantised.modelslim()
    biases = Weights()

    def shift(source, size, *projections, spread=lambda values: values):
        biases.random("shift", size, deviation=1.0)
        values = biases.pop("shift").astype(np.float32)
        add(source, values)
        for name in projections:
            weight = weights[f"{name}.weight"] * weights[f"{name}.weight_scale"].astype(np.float32)
            add(name, -weight @ spread(values))

    def add(name, values):
        biases[f"{name}.bias"] = biases.get(f"{name}.bias", weights.get(f"{name}.bias", 0)) + values

    hidden = config["hidden_size"]
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        shift(f"{layer}.input_layernorm", hidden, *(f"{layer}.self_attn.{x}_proj" for x in "qkv"))
        shift(f"{layer}.post_attention_layernorm", hidden, *(f"{layer}.mlp.{x}_proj" for x in ("gate", "up")))
        # Two query heads share each of the two value heads.
        shift(
            f"{layer}.self_attn.v_proj",
            hidden // 2,
            f"{layer}.self_attn.o_proj",
            spread=lambda values: values.reshape(2, -1).repeat(2, axis=0).flatten(),
        )
    weights |= {name: bias.astype(np.float16) for name, bias in biases.items()}
    files["quant_model_description.json"] |= dict.fromkeys(biases, "FLOAT")
    return custom_checkpoint("smoothed", config, weights, files)
