"""Writes any tiny model as ModelSlim would, and keeps the float values that its tensors stand for."""

import re

import numpy as np
import torch

from tests.engines.harness.models.quantised import modelslim as slim
from tests.engines.harness.models.quantised.format import Draft
from tests.engines.harness.models.quantised.schemes import round_layer
from tests.engines.harness.models.storage_types import cast

_TOWER = re.compile(r"vis(ual|ion)|projector")
_EXPERT = re.compile(r".*\.experts\.\d+\.\w+")
_AFTER_A_NORM = re.compile(r".*self_attn\.([qkv]_proj|q_[ab]_proj|kv_a_proj_with_mqa)")
_OTHER_LAYER = re.compile(r".*\.(o_proj|(gate|up|down)_proj|w[123]|wq_[ab]|wo_b|out_proj|in_proj_(qkv|z))")
_INPUT_RANGE = (-6, 6)


def _scheme(layer, kind):
    """As in the published checkpoints, only routed experts have 4 bits, and attention's inputs are static."""
    if _TOWER.search(layer) or not (_OTHER_LAYER.fullmatch(layer) or _AFTER_A_NORM.fullmatch(layer)):
        return None
    if kind == "mxfp":
        return slim.MXFP8
    if _EXPERT.fullmatch(layer):
        return slim.W4A8 if kind == "w4a8" else slim.W8A8_DYNAMIC
    return slim.W8A8 if _AFTER_A_NORM.fullmatch(layer) else slim.W8A8_DYNAMIC


def quantised(model, config, weights):
    """Returns the JSON files, the tensors of each other file, and the values that the tensors stand for."""
    values = {name: (x.float() if x.is_floating_point() else x).numpy() for name, x in weights.items()}
    tensors = {
        name: cast(x, "bfloat16") if weights[name].dtype == torch.bfloat16 else x
        for name, x in values.items()
    }
    if model.format == "float":
        return {}, {"model.safetensors": tensors}, values
    writer, schemes = slim.ModelSlim(), {}
    # ModelSlim writes experts one by one. These views write through to the twin's stack.
    for stack in [name for name in values if re.search(r"experts\.(gate_up|down)_proj$", name)]:
        del tensors[stack]
        parts = ["gate_proj", "up_proj"] if stack.endswith("gate_up_proj") else ["down_proj"]
        for expert, stacked in enumerate(values[stack]):
            for part, view in zip(parts, np.split(stacked, len(parts)), strict=True):
                values[f"{stack.rpartition('.')[0]}.{expert}.{part}.weight"] = view
    for name in [name.removesuffix(".weight") for name in values if name.endswith(".weight")]:
        if scheme := _scheme(name, model.format):
            weight = values[f"{name}.weight"]
            layer = round_layer(name, weight, values.get(f"{name}.bias"), scheme, "float32", _INPUT_RANGE)
            tensors |= {f"{name}.{last}": x for last, x in writer.tensors(layer, "bfloat16").items()}
            weight[...], schemes[name] = layer.values, scheme
    _, tensors, files = writer.finish(Draft(config, tensors, "bfloat16", {}, schemes, set()))
    description = files["quant_model_description.json"]
    if model.has_int8_cache:
        _add_int8_cache(config, tensors, description)
    (index,) = (data for name, data in files.items() if ".index." in name)
    (shard,) = set(index["weight_map"].values())
    index["weight_map"] = dict.fromkeys(tensors, shard)
    shards = {shard: tensors}
    if model.is_rotated:
        # A random model is as good as a rotated one. Only a drafter needs to know the rotation.
        hidden = config.get("text_config", config)["hidden_size"]
        shards["optional/quarot.safetensors"] = {"global_rotation": np.roll(np.eye(hidden, dtype="f4"), 1, 0)}
        description["optional"] = {"quarot": {"rotation_map": {"global_rotation": list(shards)[-1]}}}
    return files, shards, values


def _add_int8_cache(config, tensors, description):
    """The scales clamp nothing, so the twin needs no such cache."""
    layers = sorted(
        {name.partition(".self_attn.")[0] + ".self_attn" for name in tensors if ".self_attn." in name}
    )
    added, step = {}, _INPUT_RANGE[1] / 127
    if "index_topk" in config:
        indexers = [f"{layer}.indexer" for layer in layers]
        rotation = np.roll(np.eye(config["index_head_dim"], dtype="f4"), 1, 0)
        added, kind = {f"{name}.{part}_rot": rotation for name in indexers for part in "qk"}, "FLOAT"
        keys = ["indexer_quant_type", *(f"{name}.quant_type" for name in indexers)]
        description |= dict.fromkeys(keys, "INT8_DYNAMIC")
    elif "kv_lora_rank" in config:
        for part, heads in ("q", config["num_attention_heads"]), ("k", 1), ("v", 1):
            added |= {f"{layer}.fa_{part}.scale": np.full((heads, 1), step, "f4") for layer in layers}
            added |= {f"{layer}.fa_{part}.offset": np.zeros((heads, 1), "i1") for layer in layers}
        description |= {f"{layer}.quant_type": "INT8" for layer in layers} | {"fa_quant_type": "FAKQuant"}
        kind = "FAQuant"
    else:
        width = config["num_key_value_heads"] * config["head_dim"]
        for last, value in ("scale", step), ("offset", 0):
            added |= {
                f"{n}.{part}_proj.kv_cache_{last}": np.full(width, value, "f4")
                for n in layers
                for part in "kv"
            }
        description |= {"kv_cache_type": "C8", "kv_quant_type": "C8"}
        kind = "C8"
    tensors |= added
    description |= dict.fromkeys(added, kind)
