"""Adapters in PEFT's form. The reference of each is a checkpoint with the adapter merged in."""

import importlib
import json
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

from tests.engines.harness.checks import compare, situations
from tests.engines.harness.models import custom_checkpoint
from tests.engines.harness.models.architectures import ARCHITECTURES
from tests.engines.harness.models.quantised import QUANTISED
from tests.engines.harness.models.weights import Weights
from tests.engines.harness.protocol import Request, Sampling
from tests.engines.harness.text import random_prompt

ATTENTION, MLP = ("q_proj", "k_proj", "v_proj", "o_proj"), ("gate_proj", "up_proj", "down_proj")
LATENT = ("q_a_proj", "kv_a_proj_with_mqa", "q_b_proj", "kv_b_proj", "o_proj")
VOCABULARY = ("embed_tokens", "lm_head")
PREFIX = "base_model.model."
_EXPERT = re.compile(r"\.experts\.\d+\.")


@dataclass(frozen=True)
class Adapter:
    folder: str
    merged: str

    @property
    def name(self):
        return Path(self.folder).name


@cache
def _base(family):
    """Returns the config and the float weights of a family, or of the checkpoint in a folder."""
    if (folder := Path(family)).is_absolute():
        return json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")
    return QUANTISED[family].dequantised() if family in QUANTISED else ARCHITECTURES[family]()


def adapter(family, rank, modules, edit=None, *, saves_embeddings=False, shares_outer=False, **settings):
    """`modules` are expressions for the ends of names. `edit` changes the tensors, and not the reference."""
    (config, weights), factors = _base(family), Weights()
    merged, targets = dict(weights), set()
    for name in filter(re.compile(rf"(.*\.)?({'|'.join(modules)})\.weight").fullmatch, weights):
        module = name.removesuffix(".weight")
        leaf = module.rpartition(".")[2]
        own_rank = settings.get("rank_pattern", {}).get(leaf, rank)
        alpha = settings.get("alpha_pattern", {}).get(leaf, 2 * rank)
        scale = alpha / (own_rank**0.5 if settings.get("use_rslora") else own_rank)
        is_embedding = leaf == "embed_tokens"
        outputs, inputs = weights[name].shape[:: -1 if is_embedding else 1]
        keys = [
            f"{PREFIX}{module}.lora_embedding_{side}"
            if is_embedding
            else f"{PREFIX}{module}.lora_{side}.weight"
            for side in "AB"
        ]
        factors.random(keys[0], own_rank, inputs, deviation=1.0 if is_embedding else inputs**-0.5)
        factors.random(keys[1], outputs, own_rank, deviation=0.4 / scale / own_rank**0.5)
        if shares_outer and (stem := _EXPERT.sub(".experts.0.", module)) != module:
            outer = keys[leaf == "down_proj"]
            factors[outer] = factors[outer.replace(module, stem)]
        change = scale * factors[keys[1]].astype(np.float32) @ factors[keys[0]].astype(np.float32)
        merged[name] = weights[name] + (change.T if is_embedding else change)
        targets.add(leaf)
        if leaf in VOCABULARY and saves_embeddings:
            factors[f"{PREFIX}{module}.base_layer.weight"] = weights[name]
    if shares_outer:
        _stack_experts(factors)
    if edit:
        edit(factors)
    settings = {"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank, **settings}
    files = {"adapter_config.json": {"target_modules": sorted(targets), **settings}}
    folder = custom_checkpoint("adapter", config, factors, files, weights_file="adapter_model.safetensors")
    return Adapter(folder, custom_checkpoint("merged", config, merged))


def _stack_experts(factors):
    """Leaves one tensor for each factor of a layer's experts. They all share the one at the hidden states."""
    stacks = {}
    for key in list(filter(_EXPERT.search, factors)):
        stacks.setdefault(_EXPERT.sub(".experts.", key), []).append(factors.pop(key))
    for key, stack in stacks.items():
        is_outer = ("down_proj" in key) == ("lora_B" in key)
        factors[key] = np.stack(stack[:1] if is_outer else stack)


def spelling(target):
    """Returns the module that says how the engine takes adapters."""
    return importlib.import_module(f"tests.engines.{target.engine}_tests.lora.spelling")


def options(target, family, adapters, dtype=None, **changes):
    small = situations.small_options(target, family, dtype or target.dtypes[0], **changes)
    return spelling(target).with_adapters(small, adapters)


def answer_with(target, engine, adapters, prompts=None, tokens=8):
    """Checks one batch, with a request for each adapter or None. Returns its steps."""
    prompts = prompts or [random_prompt(5 + 23 * index, "adapted") for index in range(len(adapters))]
    requests = [Request(prompt, Sampling(tokens, logprobs=3)) for prompt in prompts]
    with engine.observed.watch() as steps:
        answers = engine.run(spelling(target).generate, requests, adapters)
    for each, prompt, answer in zip(adapters, prompts, answers, strict=True):
        compare.assert_greedy(each.merged if each else engine.model, prompt, answer, engine.dtype)
    return steps


def _with_module(module, inputs=512, outputs=512):
    def add(factors):
        factors.random(f"{PREFIX}{module}.lora_A.weight", 4, inputs, deviation=0.1)
        factors.random(f"{PREFIX}{module}.lora_B.weight", outputs, 4, deviation=0.1)

    return lambda: adapter("llama", 4, ("o_proj",), add)


#: Adapters for Llama that must be refused, each with a pattern for the message.
FAULTY = {
    "a layer that the model lacks": (_with_module("model.layers.1.mlp.fc1"), r"no place .*1\.mlp\.fc1"),
    "a layer beyond the last": (_with_module("model.layers.7.self_attn.o_proj"), r"no place .*layers\.7"),
    "a tower": (_with_module("vision_tower.layers.0.self_attn.o_proj"), "no place .*vision_tower"),
    "another width": (
        _with_module("model.layers.1.self_attn.o_proj", outputs=640),
        r"1\.self_attn\.o_proj are \[4, 512\] and \[640, 4\]",
    ),
}
