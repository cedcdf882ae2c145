"""MTP for each family that has it, and with several modules. A module is a copy of the model's last layer."""

import json
import re
import shutil
from pathlib import Path

import pytest

from tests.engines.harness.checks import compare
from tests.engines.harness.protocol import Options, Request, Sampling
from tests.engines.harness.text import random_prompt
from tests.engines.survey import pairs
from tests.engines.survey.models import Checkpoint, has_towers, tiny_checkpoint
from tests.engines.vllm_tests import in_engine
from tests.engines.vllm_tests.starts import IN_PROCESS

pytestmark = [pytest.mark.long, pytest.mark.newest, pytest.mark.on_host]

# What a checkpoint calls a module's layer, its two input norms, its projection and its final norm.
_AFTER = "{layers}.{last_plus}"
LIKE_DEEPSEEK = [_AFTER, *(f"{_AFTER}.{name}" for name in ("enorm", "hnorm", "eh_proj", "shared_head.norm"))]
LIKE_EXAONE = [
    "mtp.layers.{index}",
    "mtp.pre_fc_norm_embedding",
    "mtp.pre_fc_norm_hidden",
    "mtp.fc",
    "mtp.norm",
]
NAMES = {
    "DeepseekV3ForCausalLM": LIKE_DEEPSEEK,
    "GlmMoeDsaForCausalLM": LIKE_DEEPSEEK,
    "Glm4MoeForCausalLM": LIKE_DEEPSEEK,
    "Glm4MoeLiteForCausalLM": LIKE_DEEPSEEK,
    "GlmOcrForConditionalGeneration": LIKE_DEEPSEEK,
    "HYV3ForCausalLM": [*LIKE_DEEPSEEK[:4], f"{_AFTER}.final_layernorm"],
    "Ernie4_5_MoeForCausalLM": [
        f"model.mtp_{name}.0" for name in ("block", "emb_norm", "hidden_norm", "linear_proj")
    ],
    "ExaoneMoeForCausalLM": LIKE_EXAONE,
    "Exaone4_5_ForConditionalGeneration": LIKE_EXAONE,
    "LongcatFlashForCausalLM": [
        *(f"model.mtp.layers.0{name}" for name in ("", ".enorm.m", ".hnorm.m", ".eh_proj")),
        "model.mtp.norm",
    ],
}
# These families' modules have a dense MLP, like their first layer.
DENSE = ("Ernie4_5_MoeForCausalLM", "ExaoneMoeForCausalLM")
# What a layer adds to the residual. Turned down, the next token depends mostly on the last one.
ADDED = re.compile(r"(o_proj|down_proj|post_(self_attn|mlp|feedforward)_layernorm)(\.weight)?$")
PROMPTS = [random_prompt(length, "families") for length in (1, 20, 150)]


def module(architecture, weights, config, index):
    """Returns the tensors of a module that guesses from the last token's embedding."""
    import torch

    hidden, count = config["hidden_size"], config.get("num_layers") or config["num_hidden_layers"]
    embedding = next(name for name in weights if name.endswith("embed_tokens.weight"))
    decoder = embedding.removesuffix(".embed_tokens.weight")
    places = {"layers": f"{decoder}.layers", "last_plus": count + index, "index": index}
    layer, *others = (name.format(**places) for name in NAMES[architecture])
    source = f"{decoder}.layers.{0 if architecture in DENSE else count - 1}."
    parts = {name.removeprefix(source): x for name, x in weights.items() if name.startswith(source)}
    if architecture == "LongcatFlashForCausalLM":
        # Its layers are double, and a module is one dense half.
        halves = {name.replace(".0.", "."): x for name, x in parts.items() if re.match(r"\w+\.0\.", name)}
        parts = {name.replace("mlps.", "transformer_layer.mlp."): x for name, x in halves.items()}
    tensors = {f"{layer}.{name}": x for name, x in parts.items()}
    values = (
        torch.ones(hidden),
        torch.ones(hidden),
        torch.eye(hidden, 2 * hidden),
        weights[f"{decoder}.norm.weight"],
    )
    tensors |= {f"{name}.weight": x for name, x in zip(others, values, strict=False)}
    if NAMES[architecture] is LIKE_DEEPSEEK:
        tensors[f"{layer}.embed_tokens.weight"] = weights[embedding]
        tensors[f"{layer}.shared_head.head.weight"] = weights.get("lm_head.weight", weights[embedding])
    if architecture == "LongcatFlashForCausalLM":
        tensors["model.mtp.embed_tokens.weight"] = weights[embedding]
    return tensors


def checkpoints(architecture, modules, folder):
    """Returns the model for transformers, and the same with its modules."""
    from safetensors.torch import load_file, save_file

    source = tiny_checkpoint(architecture)
    weights, config = load_file(Path(source.folder, "model.safetensors")), source.config
    # One adds this norm's result itself, and the other through its experts that do nothing.
    adds_norm = architecture in ("Exaone4_5_ForConditionalGeneration", "LongcatFlashForCausalLM")
    for name in weights:
        if ADDED.search(name) or (adds_norm and "post_attention_layernorm" in name):
            weights[name] = weights[name] * 0.004
    plain, drafting = (shutil.copytree(source.folder, folder / name) for name in ("a", "b"))
    save_file(weights, plain / "model.safetensors", {"format": "pt"})
    text = config.get("text_config", config)
    for index in range(modules):
        weights |= {name: x.clone() for name, x in module(architecture, weights, text, index).items()}
    save_file(weights, drafting / "model.safetensors", {"format": "pt"})
    config["num_nextn_predict_layers"] = text["num_nextn_predict_layers"] = modules
    config["vocab_size"] = text["vocab_size"]
    (drafting / "config.json").write_text(json.dumps(config))
    return Checkpoint(str(plain), source.model_class), str(drafting)


@pytest.mark.parametrize(
    ("architecture", "modules", "drafts"),
    [*((name, 1, 2) for name in NAMES), ("DeepseekV3ForCausalLM", 3, 3), ("Glm4MoeForCausalLM", 2, 4)],
)
def test_drafts_are_accepted_and_the_tokens_are_the_models_own(
    target, tmp_path, architecture, modules, drafts
):
    plain, drafting = checkpoints(architecture, modules, tmp_path)
    arguments = {
        "speculative_config": {"method": "mtp", "num_speculative_tokens": drafts},
        "disable_log_stats": False,
    }
    arguments |= pairs.TEXT_ONLY["vllm"] if has_towers(plain.config) else {}
    options = Options(drafting, "float32", engine_arguments=arguments, environment=IN_PROCESS, **pairs.SIZES)
    with target.offline(options) as engine:
        answers = engine.generate([Request(prompt, Sampling(40, logprobs=3)) for prompt in PROMPTS])
        counters = engine.run(in_engine.counters)
    for prompt, (answer,) in zip(PROMPTS, answers, strict=True):
        expected = plain.logprobs(prompt, answer.tokens)
        compare.assert_best(plain.folder, compare.shortfall(expected, answer.tokens), "float32")
        compare.assert_close(plain.folder, compare.logprob_errors(expected, answer), "float32")
    drafted, accepted = (counters[f"vllm:spec_decode_num_{kind}_tokens"] for kind in ("draft", "accepted"))
    assert 0.15 * drafted < accepted < drafted
