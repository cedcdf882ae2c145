"""Model overrides, embeddings, and weights that change while the engine runs."""

import sys
from dataclasses import replace

import pytest

from tests.engines.harness.checks import compare, situations
from tests.engines.harness.models import checkpoint, custom_checkpoint
from tests.engines.harness.models.architectures import ARCHITECTURES
from tests.engines.harness.models.quantised import QUANTISED
from tests.engines.harness.text import random_prompt
from tests.engines.sglang_tests.rig.damaged import without_scales

pytestmark = pytest.mark.on_host

PACK = f"{__package__}.rig.override_pack"


def class_for(scheduler, architecture):
    from sglang.srt.models.registry import ModelRegistry

    return ModelRegistry.resolve_model_cls([architecture])[0].__name__


def override_is_imported(scheduler):
    return f"{__package__}.rig.override_model" in sys.modules


def test_an_override_is_lazy_selected_like_a_patch_and_undone(bench):
    assert not bench(override_is_imported, DLPATCH_PACKS=PACK)
    assert bench(class_for, "AcmeForCausalLM", DLPATCH_PACKS=PACK) == "StubbornLlama"
    assert bench(class_for, "LlamaForCausalLM", DLPATCH_ENABLE="acme.LlamaForCausalLM") == "StubbornLlama"
    assert bench(class_for, "LlamaForCausalLM") == "LlamaForCausalLM"


@pytest.mark.long
def test_an_override_reaches_the_worker(target):
    environment = {"DLPATCH_PACKS": PACK, "DLPATCH_ENABLE": "acme.LlamaForCausalLM"}
    with target.offline(
        situations.small_options(target, "llama", "float32", environment=environment)
    ) as engine:
        ((_, completion),) = situations.answer(engine, [random_prompt(9, "override")], [4])
    assert completion.tokens == [42] * 4


def embedding_error(engine, model, prompt):
    """Returns the largest difference between SGLang's embedding and that of transformers."""
    import torch
    from transformers import AutoModel, AutoTokenizer

    tokens = AutoTokenizer.from_pretrained(model)(prompt, return_tensors="pt").input_ids
    with torch.no_grad():
        last = AutoModel.from_pretrained(model, dtype=torch.float32)(tokens).last_hidden_state[0, -1]
    return float((torch.tensor(engine.encode(prompt)["embedding"]) - last / last.norm()).abs().max())


@pytest.mark.long
def test_a_decoder_gives_the_embeddings_of_transformers(target):
    options = situations.small_options(target, "llama", "float32", engine_arguments={"is_embedding": True})
    with target.offline(options) as engine:
        assert engine.run(embedding_error, options.model, "The capital of France") < 1e-4


def update_weights(engine, model):
    return engine.update_weights_from_disk(model)[:2]


@pytest.mark.long
def test_updated_weights_are_used_by_captured_graphs(target):
    config, weights = ARCHITECTURES["llama"]()
    other = custom_checkpoint(
        "mirrored", config, {name: value[::-1].copy() for name, value in weights.items()}
    )
    with target.offline(situations.small_options(target, "llama", "float32")) as engine:
        situations.alone(engine)
        assert engine.run(update_weights, other)[0]
        compare.assert_all_greedy(
            other, situations.answer(engine, [random_prompt(9, "new")], [12]), "float32"
        )


@pytest.mark.long
def test_quantised_weights_are_updated_and_a_failed_update_changes_nothing(target, tmp_path):
    recipe = QUANTISED["awq_deepseek"]
    config, weights = recipe.model()
    mirrored = {name: value[::-1].copy() for name, value in weights.items()}
    other = custom_checkpoint("mirrored_awq", *replace(recipe, model=lambda: (config, mirrored))("float16"))
    prompts = [random_prompt(9, "new")]
    with target.offline(situations.small_options(target, "awq_deepseek", "float16")) as engine:
        situations.alone(engine)
        succeeded, message = engine.run(update_weights, checkpoint("fp8_deepseek"))
        assert not succeeded and "its settings are not those" in message
        succeeded, message = engine.run(update_weights, without_scales(other, tmp_path))
        assert not succeeded and "o_proj.scales. Nothing has changed" in message
        answers = situations.answer(engine, prompts, [8])
        compare.assert_all_greedy(checkpoint("awq_deepseek"), answers, "float16")
        assert engine.run(update_weights, other)[0]
        compare.assert_all_greedy(other, situations.answer(engine, prompts, [8]), "float16")
