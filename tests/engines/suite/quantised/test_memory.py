"""Weights stay as small as they are in the checkpoint, at the widths of a real model."""

from functools import cache
from pathlib import Path

import pytest

from tests.engines.harness.checks import situations
from tests.engines.harness.models import architectures, custom_checkpoint, quantised
from tests.engines.harness.models.quantised import Recipe, Scheme, slim
from tests.engines.harness.models.weights import Weights
from tests.engines.suite.quantised import PROMPTS, on_checkpoints, options_for

pytestmark = pytest.mark.on_host


@cache
def wide_model():
    """One layer, with the attention of Qwen3-0.6B, and experts as wide as Qwen3-30B-A3B's."""
    sizes = {"hidden_size": 1024, "num_hidden_layers": 1, "moe_intermediate_size": 768}
    heads = {"num_attention_heads": 16, "num_key_value_heads": 8}
    config, weights = architectures.qwen3_moe()[0] | sizes | heads, Weights()
    (layer,) = weights.decoder(config)
    weights.attention(f"{layer}.self_attn", config, head_norms=True)
    architectures.add_experts(weights, f"{layer}.mlp", 8, 1024, 768)
    return config, weights


RECIPES = {
    "w8a8": Recipe(quantised.ModelSlim(), wide_model, {".*self_attn.*": slim.W8A8, ".*": slim.W8A8_DYNAMIC}),
    "w4a8": Recipe(quantised.ModelSlim(), wide_model, {".*": slim.W4A8}),
    "w8a16": Recipe(quantised.ModelSlim(), wide_model, {".*": slim.W8A16}),
    "int4_in_groups_of_32": Recipe(quantised.CompressedTensors(), wide_model, {".*": Scheme(4, 32)}),
    "gptq": Recipe(quantised.Gptq(), wide_model, {".*": quantised.INT4}),
    "awq": Recipe(quantised.Awq(), wide_model, {".*": quantised.INT4_ASYMMETRIC}),
    "fp8": Recipe(quantised.Fp8(), wide_model, {".*": quantised.FP8_BLOCK}),
    "mxfp4": Recipe(quantised.CompressedTensors(), wide_model, {".*": quantised.MXFP4}),
}


def on_disk(model):
    return sum(path.stat().st_size for path in Path(model).glob("*.safetensors"))


def resident(target, model):
    """Returns the bytes of all tensors that are alive at the first step."""
    options = options_for(target, "modelslim", model, environment={"SUITE_LIST_TENSORS": "1"})
    with target.offline(options) as engine:
        situations.answer(engine, PROMPTS[:1], [2])
        return sum(
            {tensor["address"]: tensor["bytes"] for tensor in engine.observed.read("tensors")}.values()
        )


@pytest.fixture(scope="module")
def not_weights(target):
    """The bytes of the cache and the buffers, which quantising the weights does not change."""
    model = custom_checkpoint("wide", *wide_model())
    return resident(target, model) - on_disk(model)


@on_checkpoints(*RECIPES, recipes=RECIPES)
def test_resident_weights_are_within_a_tenth_of_the_checkpoints_size(target, not_weights, name, family):
    model = custom_checkpoint(name, *RECIPES[name]())
    share = (resident(target, model) - not_weights) / on_disk(model)
    print(f"Resident weights of {name}: {share:.3f} of the checkpoint")
    assert share == pytest.approx(1, abs=0.1)
