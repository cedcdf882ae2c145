"""SmolLM2 in each main format: a trained model, whose outliers and odd widths the tiny ones lack."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from safetensors import deserialize

from tests.engines.harness.checks import reference
from tests.engines.harness.models import checkpoint, custom_checkpoint, quantised
from tests.engines.harness.models.quantised import Recipe, Scheme, slim
from tests.engines.harness.models.storage_types import BFLOAT16, widen
from tests.engines.harness.protocol import Options
from tests.engines.harness.text import encode
from tests.engines.suite.quantised import on_checkpoints

pytestmark = [pytest.mark.on_host, pytest.mark.needs("prompt_logprobs")]

PARAGRAPHS = Path(__file__).with_name("passage.txt").read_text().splitlines()


def smollm2():
    folder = Path(checkpoint("smollm2"))
    weights = {
        name: widen(np.frombuffer(tensor["data"], BFLOAT16).reshape(tensor["shape"]))
        for name, tensor in deserialize((folder / "model.safetensors").read_bytes())
    }
    return json.loads((folder / "config.json").read_text()), weights


# Its width is 576, which 128 does not divide. Where the inputs of `down_proj` are rounded, their
# outliers make the oracle in float16 itself uncertain by 0.7% on 1,400 tokens.
RECIPES = {
    "modelslim_static": Recipe(quantised.ModelSlim(), smollm2, {".*self_attn.*": slim.W8A8, ".*": None}),
    "modelslim_dynamic": Recipe(quantised.ModelSlim(), smollm2, {".*": slim.W8A8_DYNAMIC}),
    "modelslim_w4a8": Recipe(
        quantised.ModelSlim(), smollm2, {".*(gate|up)_proj": slim.W4A8_GROUPED, ".*": slim.W8A16}
    ),
    "compressed_tensors_int4": Recipe(quantised.CompressedTensors(), smollm2, {".*": Scheme(4, 32)}),
    "gptq": Recipe(quantised.Gptq(), smollm2, {".*": Scheme(4, 32, symmetric=False, reordered=True)}),
    "awq": Recipe(quantised.Awq(), smollm2, {".*": Scheme(4, 64, symmetric=False)}),
    "fp8": Recipe(quantised.Fp8(), smollm2, {".*": quantised.FP8_BLOCK}),
    "mxfp4": Recipe(quantised.CompressedTensors(), smollm2, {".*": quantised.MXFP4}),
}


def quantise(name, calibration):
    original = checkpoint("smollm2")
    recipe = replace(RECIPES[name], input_ranges=reference.input_ranges(original, calibration))
    config, weights, *more = recipe()
    files = {
        file: json.loads(Path(original, file).read_text())
        for file in ("tokenizer.json", "tokenizer_config.json")
    }
    return custom_checkpoint(name, config, weights, files | (more[0] if more else {}))


@on_checkpoints(*RECIPES, recipes=RECIPES)
def test_the_perplexity_of_smollm2_is_within_a_hundredth_of_the_oracles(target, name, family):
    # Rounded inputs make each logprob noisy, so their paragraphs are scored in more pairs.
    distances = (1, 2, 3) if RECIPES[name].precision("float16") == "int8" else (1,)
    texts = [f"{PARAGRAPHS[i - back]}\n{text}" for back in distances for i, text in enumerate(PARAGRAPHS)]
    prompts = [encode(checkpoint("smollm2"), text) for text in texts]
    model = quantise(name, prompts[0])
    with target.offline(Options(model, "float16", cache_tokens=1024, max_length=512, max_batch=1)) as engine:
        found = np.concatenate([engine.prompt_logprobs(prompt) for prompt in prompts])
    expected = np.concatenate(
        [reference.logprobs(model, p[:1], p[1:])[range(len(p) - 1), p[1:]] for p in prompts]
    )
    perplexity, oracles = np.exp(-found.mean()), np.exp(-expected.mean())
    print(f"Perplexity of {name} on {len(found)} tokens: {perplexity:.3f}, and the oracle's is {oracles:.3f}")
    assert oracles < 50, "the quantised model no longer knows English"
    assert perplexity == pytest.approx(oracles, rel=0.01)
