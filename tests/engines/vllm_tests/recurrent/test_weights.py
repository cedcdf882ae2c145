"""Recurrent layers with quantised, adapted and reloaded weights."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from tests.engines.harness.checks import compare, situations
from tests.engines.harness.models import checkpoint, custom_checkpoint
from tests.engines.harness.models.quantised import modelslim
from tests.engines.harness.models.quantised.recipe import Recipe
from tests.engines.harness.models.weights import Weights
from tests.engines.harness.text import random_prompt
from tests.engines.vllm_tests.own_runner.test_adapted_mixtures import answer_with
from tests.engines.vllm_tests.starts import IN_PROCESS, small

pytestmark = [pytest.mark.long, pytest.mark.newest]
PROMPTS = [random_prompt(length, "hybrid weights") for length in (7, 40, 150)]


def read(family):
    """Returns the config, the float32 weights and the processor's files of a family's checkpoint."""
    from safetensors.torch import load_file

    folder = Path(checkpoint(family))
    config = json.loads((folder / "config.json").read_text())
    config |= {key: config.get("text_config", config)[key] for key in ("bos_token_id", "eos_token_id")}
    weights = {name: x.float().numpy() for name, x in load_file(folder / "model.safetensors").items()}
    others = (path for path in folder.glob("*.json") if path.name != "config.json")
    return config, weights, {path.name: json.loads(path.read_text()) for path in others}


class DecoderRecipe(Recipe):
    """Also quantises the projections whose names do not end in `_proj`, and leaves the tower."""

    def schemes_by_layer(self, weights):
        layers = [
            name.removesuffix(".weight") for name, x in weights.items() if "_proj" in name and x.ndim == 2
        ]
        return {name: self.scheme_of(name) for name in layers if "visual" not in name}


@pytest.mark.parametrize(
    ("family", "ranks", "ba"),
    [("qwen3_5", 1, None), ("qwen3_5", 2, modelslim.W8A8_DYNAMIC), ("qwen3_next", 1, None)],
)
def test_modelslim_w8a8(target, family, ranks, ba):
    config, weights, files = read(family)
    plan = {
        r".*in_proj_[ab]+": ba,
        r".*(in_proj_z|self_attn\..*)": modelslim.W8A8,
        ".*": modelslim.W8A8_DYNAMIC,
    }
    recipe = DecoderRecipe(modelslim.ModelSlim(), lambda: (config, weights), plan)
    config, weights, own_files, *more = recipe("float16")
    model = custom_checkpoint("quantised hybrid", config, weights, files | own_files, *more)
    options = situations.small_options(target, family, "float16", ranks=ranks)
    with target.offline(replace(options, model=model)) as engine:
        answers = situations.answer(engine, PROMPTS, [16] * 3, logprobs=3)
        assert {"w8a8_linear", "static_w8a8_linear", "gated_delta"} <= engine.observed.ops()
    compare.assert_all_greedy(model, answers, "int8")


@pytest.mark.parametrize(
    ("family", "modules"),
    [
        ("qwen3_5", ["in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a", "out_proj"]),
        ("nemotron_h", ["in_proj", "out_proj"]),
        ("lfm2", ["in_proj", "out_proj"]),
    ],
)
def test_an_adapter_of_the_recurrent_layers_shares_a_batch_with_a_plain_request(target, family, modules):
    config, weights, files = read(family)
    factors, merged = Weights(), dict(weights)
    for name in (name for name in weights if name.split(".")[-2] in modules and "visual" not in name):
        (outputs, inputs), stem = weights[name].shape, f"base_model.model.{name.removesuffix('.weight')}"
        factors.linear(f"{stem}.lora_A", 8, inputs)
        factors.random(f"{stem}.lora_B.weight", outputs, 8, deviation=0.1)
        down, up = (factors[f"{stem}.lora_{side}.weight"].astype(np.float32) for side in "AB")
        merged[name] = weights[name] + up @ down
    settings = {
        "adapter_config.json": {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": modules}
    }
    adapter = custom_checkpoint(
        "adapter", config, factors, settings, weights_file="adapter_model.safetensors"
    )
    options = small(target, family)
    options = replace(options, engine_arguments=options.engine_arguments | {"enable_lora": True})
    with target.offline(options) as engine:
        answer_with(
            engine, [(adapter, custom_checkpoint("merged", config, merged, files)), (None, engine.model)]
        )


def reload(llm, folder):
    llm.collective_rpc("reload_weights", kwargs={"weights_path": folder})


def load_directly(llm, folder):
    """Does what the worker extensions of trainers do."""
    from safetensors.torch import load_file

    llm.apply_model(lambda model: model.load_weights(load_file(f"{folder}/model.safetensors").items()))


@pytest.mark.parametrize(
    ("family", "load"),
    [("qwen3_5", reload), ("qwen3_5", load_directly), ("nemotron_h", reload), ("kimi_linear", reload)],
)
def test_graphs_follow_reloaded_weights(target, family, load):
    config, weights, files = read(family)
    random = np.random.default_rng(0)
    changed = {
        name: (x * random.uniform(0.5, 1.5, x.shape)).astype(np.float32) for name, x in weights.items()
    }
    other = custom_checkpoint("reloaded hybrid", config, changed, files)
    with target.offline(small(target, family, prefix_caching=False, environment=IN_PROCESS)) as engine:
        situations.answer(engine, PROMPTS, [6] * 3)
        engine.run(load, other)
        compare.assert_all_greedy(
            other, situations.answer(engine, PROMPTS, [8] * 3, logprobs=3), engine.dtype
        )
