"""A tiny checkpoint that stands for a recipe's, and a float twin with the same weights for transformers."""

import json
import re
import shutil
from functools import cache
from pathlib import Path

from safetensors.torch import load_file

from tests.engines.harness.models.storage_types import serialise
from tests.engines.harness.storage import cache_folder, content_key, stored
from tests.engines.survey.models import Checkpoint, tiny_checkpoint
from tests.engines.vendors.ascend.recipes import drafters, quantising
from tests.engines.vllm_tests.towers.kimi import published_k25

LONGEST_CONTEXT = 32768
_CLASSES = {"KimiK25ForConditionalGeneration": "Kimi_K25ForConditionalGeneration"}
_SPARSE = {
    "num_hidden_layers": 3,
    "mlp_layer_types": ["dense", "sparse", "sparse"],
    "layer_types": ["indexed_attention"] * 3,
}
_CHANGES = {
    "GlmMoeDsaForCausalLM": _SPARSE | {"indexer_types": ["full"] * 3, "index_topk": 128},
    "DeepseekV32ForCausalLM": {"index_topk": 128},
    "DeepseekV4ForCausalLM": {"index_topk": 32},
}
# What a layer adds to the residual. At full strength, a random model magnifies the rounding of int8.
_ADDED = re.compile(r"(o_proj|out_proj|down_proj|wo_b|w2)(\.weight)?$")
# Latent attention is sharper, and an indexer turns rounding into another choice of tokens.
_DAMPING, _LATENT_DAMPING = 0.08, 0.035
# Parsers and rerankers look these up at the start. They take the places of tokens that no answer has.
_PARSERS_TOKENS = [
    *("yes", "<tool_calls>", "</tool_calls>"),
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "<minimax:tool_call>", "</minimax:tool_call>"),
    *(f"<|tool_call{part}_{edge}|>" for part in ("", "s_section") for edge in ("begin", "end")),
]


@cache
def checkpoints(model, has_mtp: bool, overrides: str) -> tuple[str, Checkpoint]:
    """Returns the folder to serve, and what transformers runs. `overrides` is the JSON of `hf_overrides`."""
    model_class = _CLASSES.get(model.architecture, model.architecture)
    source = tiny_checkpoint(model.architecture, model_class, **_CHANGES.get(model.architecture, {}))
    layout = published_k25(source.folder) if model.architecture in _CLASSES else source.folder

    def write(folder):
        config, weights = _lengthened(source.config), _damped(source)
        own = set(weights)
        text = text_of(config)
        if has_mtp:
            weights |= drafters.mtp_module(model.architecture, weights, text)
        text["num_nextn_predict_layers"] = text["mtp_num_hidden_layers"] = int(has_mtp)
        files, tensors, values = quantising.quantised(model, config, weights)
        _save(layout, folder / "served", files | {"config.json": config}, tensors)
        twin = {name: values[name] for name in own}
        _apply_overrides(config, twin, json.loads(overrides))
        _save(source.folder, folder / "twin", {"config.json": config}, {"model.safetensors": twin})

    sources = [Path(file).read_bytes() for file in (__file__, drafters.__file__, quantising.__file__)]
    key = content_key(layout, model, has_mtp, overrides, *sources)
    folder = stored(cache_folder() / "recipes" / "models" / key, write)
    return str(folder / "served"), Checkpoint(str(folder / "twin"), model_class)


def text_of(config):
    inner = config.get("thinker_config", config)
    return inner.get("text_config", inner)


def _lengthened(config):
    text = text_of(config)
    text["max_position_embeddings"] = LONGEST_CONTEXT
    rotary = text.get("rope_parameters") or {}
    for one in [value for value in rotary.values() if isinstance(value, dict)] or [rotary]:
        if one.get("rope_type") == "yarn":
            one["original_max_position_embeddings"] = max(4096, int(LONGEST_CONTEXT / one["factor"]))
            text["max_position_embeddings"] = int(one["original_max_position_embeddings"] * one["factor"])
    return config


def _damped(source):
    weights = load_file(f"{source.folder}/model.safetensors")
    damping = _LATENT_DAMPING if "q_lora_rank" in json.dumps(source.config) else _DAMPING
    return {name: x * damping if _ADDED.search(name) else x for name, x in weights.items()}


def _apply_overrides(config, weights, overrides):
    """Makes the twin the model that `hf_overrides` makes of the checkpoint."""
    text = text_of(config)
    overrides = overrides if text is config else overrides.get("text_config", {})
    if rotary := overrides.get("rope_parameters"):
        text["rope_parameters"] = text.get("rope_parameters", {}) | rotary
    if (period := overrides.get("index_topk_freq")) and "indexer_types" in text:
        count = text["num_hidden_layers"]
        text["indexer_types"] = ["shared" if max(layer - 1, 0) % period else "full" for layer in range(count)]
        for name in [name for name in weights if ".indexer." in name]:
            if text["indexer_types"][int(name.split(".")[2])] == "shared":
                del weights[name]


def _save(source, folder, documents, shards):
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    documents = documents | {"tokenizer.json": _with_parsers_tokens(folder / "tokenizer.json")}
    for name, document in documents.items():
        (folder / name).write_text(json.dumps(document))
    for name, tensors in shards.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(serialise(tensors))


def _with_parsers_tokens(path):
    tokenizer = json.loads(path.read_text())
    vocabulary, added = tokenizer["model"]["vocab"], tokenizer["added_tokens"]
    # No prompt has these control characters.
    unused = [token for token, id_ in vocabulary.items() if 14 <= id_ < 32]
    for old, new in zip(
        unused, [token for token in _PARSERS_TOKENS if token not in vocabulary], strict=False
    ):
        vocabulary[new] = vocabulary.pop(old)
        added.append(added[0] | {"id": vocabulary[new], "content": new, "special": False})
    return tokenizer
