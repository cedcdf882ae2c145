"""The harness's drafters in the forms that lmdeploy reads. It has EAGLE for Llama, and DFlash for Qwen."""

import json
from functools import cache
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

from tests.engines.harness.models import architectures, custom_checkpoint
from tests.engines.harness.models.architectures import HIDDEN, base_config
from tests.engines.harness.models.drafters import separate
from tests.engines.harness.models.tokenizer import VOCABULARY_SIZE
from tests.engines.harness.models.weights import to_16_bits


def _read(folder):
    return json.loads(Path(folder, "config.json").read_text()), load_file(Path(folder, "model.safetensors"))


@cache
def llama(**changes):
    """`predictable()` as a Llama. With fewer layers, lmdeploy has no three inner states for EAGLE-3."""
    fields = {"head_dim": separate.HEAD, "num_hidden_layers": 7} | changes
    config, weights = architectures.dense(base_config("LlamaForCausalLM", "llama", **fields))
    for name in weights:
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            weights[name] = to_16_bits(weights[name] * 0.04)
    tables = {name: x for name, x in separate.damped(1)[1].items() if ".layers." not in name}
    return custom_checkpoint("predictable llama", config, weights | tables)


def eagle3():
    """Its vocabulary is the model's in reverse. Its values cancel the residual of the pass before."""
    config, weights = _read(separate.eagle3())
    weights["fc.weight"] = np.zeros((HIDDEN, 3 * HIDDEN), np.float16)
    weights["midlayer.self_attn.v_proj.weight"] = np.hstack([np.eye(HIDDEN), -np.eye(HIDDEN)]).astype("f2")
    weights["lm_head.weight"] = weights["lm_head.weight"][::-1].copy()
    weights["d2t"] = VOCABULARY_SIZE - 1 - 2 * np.arange(VOCABULARY_SIZE)
    return custom_checkpoint("drafter", config | {"architectures": ["LlamaForCausalLM"]}, weights)


def dflash(layers_of_the_model=2, window=None):
    """With a window, a layer that does nothing goes before the harness's, and is causal."""
    config, weights = _read(separate.dflash())
    config |= {"num_target_layers": layers_of_the_model, "layer_types": ["full_attention"]}
    config["dflash_config"]["block_size"] = 4
    if window:
        config |= {"num_hidden_layers": 2, "use_sliding_window": True, "sliding_window": window}
        config["layer_types"].insert(0, "sliding_attention")
        weights |= {name.replace("layers.0", "layers.1"): x for name, x in weights.items()}
        weights["layers.0.self_attn.o_proj.weight"] = np.zeros((HIDDEN, HIDDEN), np.float16)
    return custom_checkpoint("drafter", config, weights)
