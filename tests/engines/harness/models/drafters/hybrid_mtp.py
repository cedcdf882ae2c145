"""MTP modules beside recurrent layers. Each is made of the model's layers, and guesses from one token."""

import json
import re
import shutil
from pathlib import Path

from tests.engines.survey.models import Checkpoint, tiny_checkpoint

# What a layer adds to the residual. Turned down, the next token depends mostly on the last one.
ADDED = re.compile(r"(o_proj|out_proj|down_proj)(\.weight)?$")


def copied(weights, part, place):
    """Returns the tensors of the first layer that has `part`, under the name `place`."""
    layer = next(re.match(r".*?layers\.\d+\.", name)[0] for name in weights if part in name)
    return {name.replace(layer, f"{place}."): x for name, x in weights.items() if name.startswith(layer)}


def module(weights, hidden):
    import torch

    keep_embedding = torch.eye(hidden, 2 * hidden)
    if "backbone.norm_f.weight" in weights:
        own = {"0.enorm": torch.ones(hidden), "0.hnorm": torch.ones(hidden), "0.eh_proj": keep_embedding}
        own["1.final_layernorm"] = weights["backbone.norm_f.weight"]
        layers = copied(weights, ".q_proj.", "mtp.layers.0") | copied(weights, ".experts.", "mtp.layers.1")
        return layers | {f"mtp.layers.{name}.weight": x for name, x in own.items()}
    # Qwen's norms hold their distance from one.
    own = {"pre_fc_norm_embedding": torch.zeros(hidden), "pre_fc_norm_hidden": torch.zeros(hidden)}
    final = next(x for name, x in weights.items() if name.endswith("model.norm.weight"))
    own |= {"fc": keep_embedding, "norm": final}
    return copied(weights, ".self_attn.", "mtp.layers.0") | {
        f"mtp.{name}.weight": x for name, x in own.items()
    }


def checkpoints(architecture, folder):
    """Returns the model for transformers, and the same with its module."""
    from safetensors.torch import load_file, save_file

    source = tiny_checkpoint(architecture)
    weights, config = load_file(Path(source.folder, "model.safetensors")), source.config
    weights = {name: x * 0.004 if ADDED.search(name) else x for name, x in weights.items()}
    plain, drafting = (shutil.copytree(source.folder, folder / name) for name in ("a", "b"))
    save_file(weights, plain / "model.safetensors", {"format": "pt"})
    text = config.get("text_config", config)
    weights |= {name: x.clone() for name, x in module(weights, text["hidden_size"]).items()}
    save_file(weights, drafting / "model.safetensors", {"format": "pt"})
    text |= {"num_nextn_predict_layers": 1, "mtp_num_hidden_layers": 1}
    (drafting / "config.json").write_text(json.dumps(config))
    return Checkpoint(str(plain), source.model_class), str(drafting)
