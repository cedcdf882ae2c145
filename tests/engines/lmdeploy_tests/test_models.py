"""Model overrides, and the padding of vision heads."""

import pytest

from dlpatch.engines.shared.features import VISION
from tests.engines.harness.checks import reference, situations
from tests.engines.harness.models import architectures, checkpoint, custom_checkpoint
from tests.engines.harness.protocol import Options
from tests.engines.harness.text import random_prompt
from tests.engines.suite.test_vision import assert_answers_about_images

pytestmark = pytest.mark.long

PADDING = "lmdeploy.pad_vision_heads"


def registry_before_and_after_revert(engine):
    from lmdeploy.pytorch.models.module_map import CUSTOM_MODULE_MAP

    import dlpatch

    states = {patch.id: patch.state for patch in dlpatch.status().patches if patch.id.startswith("acme.")}
    registered = set(CUSTOM_MODULE_MAP)
    dlpatch.revert()
    return states, registered, set(CUSTOM_MODULE_MAP)


@pytest.mark.vendor("cpu")
@pytest.mark.parametrize(("architecture", "ranks"), [("AcmeForCausalLM", 2), ("Qwen2ForCausalLM", 1)])
def test_a_pack_adds_or_replaces_a_model_in_every_worker(target, architecture, ranks):
    config, weights = architectures.qwen2()
    model = custom_checkpoint("override", config | {"architectures": [architecture]}, weights)
    environment = {"DLPATCH_PACKS": f"{__package__}.overrides", "DLPATCH_ENABLE": f"acme.{architecture}"}
    prompt = random_prompt(12, "override")
    with target.offline(
        Options(model, "float32", cache_tokens=512, ranks=ranks, environment=environment)
    ) as engine:
        ((_, completion),) = situations.answer(engine, [prompt], [4])
        least_likely = reference.logits(checkpoint("qwen2"), prompt, completion.tokens).argmin(-1)
        assert completion.tokens == least_likely.tolist()
        states, registered, left = engine.run(registry_before_and_after_revert)
        assert states[f"acme.{architecture}"] == "applied" and architecture in registered and not left


def tower_shapes(engine):
    model = getattr(engine, "async_engine", engine).engine.executor.model_agent.patched_model.get_model()
    attention = model.visual.blocks[0].attn
    return tuple(attention.qkv.weight.shape), tuple(attention.proj.weight.shape)


@pytest.mark.parametrize("family", VISION)
def test_padded_and_unpadded_heads_give_the_same_tokens(target, family):
    """The shared suite runs the vendor's own choice, and this the other."""
    switch = "DLPATCH_DISABLE" if target.vendor == "ascend" else "DLPATCH_ENABLE"
    assert_answers_about_images(target, family, environment={switch: PADDING})


@pytest.mark.parametrize(("switch", "width"), [("DLPATCH_ENABLE", 2 * 128), ("DLPATCH_DISABLE", 2 * 80)])
def test_heads_are_padded_in_the_weights_unless_switched_off(target, switch, width):
    options = Options(
        checkpoint("qwen2_vl"), cache_tokens=2048, max_length=512, environment={switch: PADDING}
    )
    with target.offline(options) as engine:
        assert engine.run(tower_shapes) == ((3 * width, 160), (160, width))
