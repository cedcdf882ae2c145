"""The binder's account of each family, model overrides, and the padding of vision heads."""

import pytest

from dlpatch.engines.shared.features import VISION
from tests.engines.harness.checks import reference, situations
from tests.engines.harness.models import architectures, checkpoint, custom_checkpoint
from tests.engines.harness.protocol import Options
from tests.engines.harness.text import random_prompt
from tests.engines.lmdeploy_tests.driver import before, engine_of
from tests.engines.lmdeploy_tests.switching import each_without, switched_off
from tests.engines.suite.test_vision import assert_answers_about_images

PADDING = "lmdeploy.pad_vision_heads"


@pytest.mark.on_host
@pytest.mark.parametrize(
    ("model", "dtype", "expected"),
    [
        ("llama", "float32", set()),
        ("qwen3_moe", "float32", set()),
        ("awq", "float16", set()),
        ("smooth_quant", "float16", set()),
        ("deepseek_v3", "float32", {"DeepseekV2BMM", "MoEGate" if before("0.17") else "RouterGemm"}),
        ("qwen2_vl", "float32", {"Conv3d", "LayerNorm", "Linear", "GELU", "QuickGELUActivation"}),
    ],
)
def test_only_the_layers_in_plain_torch_are_fallbacks(run_scenario, model, dtype, expected):
    assert run_scenario("models.layers_off_the_kernels", model, dtype) == expected


def registry_before_and_after_revert(engine):
    from lmdeploy.pytorch.models.module_map import CUSTOM_MODULE_MAP

    import dlpatch

    states = {patch.id: patch.state for patch in dlpatch.status().patches if patch.id.startswith("acme.")}
    registered = set(CUSTOM_MODULE_MAP)
    dlpatch.revert()
    return states, registered, set(CUSTOM_MODULE_MAP)


@pytest.mark.long
@pytest.mark.on_host
@pytest.mark.parametrize(("architecture", "ranks"), [("AcmeForCausalLM", 2), ("Qwen2ForCausalLM", 1)])
def test_a_pack_adds_or_replaces_a_model_in_every_worker(target, architecture, ranks):
    config, weights = architectures.qwen2()
    model = custom_checkpoint("override", config | {"architectures": [architecture]}, weights)
    environment = {
        "DLPATCH_PACKS": f"{__package__}.packs.overrides",
        "DLPATCH_ENABLE": f"acme.{architecture}",
    }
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
    model = engine_of(engine).executor.model_agent.patched_model.get_model()
    attention = model.visual.blocks[0].attn
    return tuple(attention.qkv.weight.shape), tuple(attention.proj.weight.shape)


@pytest.mark.long
@pytest.mark.parametrize("family", VISION)
def test_padded_and_unpadded_heads_give_the_same_tokens(target, family):
    """The shared suite runs the vendor's own choice, and this the other."""
    switch = "DLPATCH_DISABLE" if target.limits["vision_head_size"] else "DLPATCH_ENABLE"
    assert_answers_about_images(target, family, environment={switch: PADDING})


@pytest.mark.long
@each_without("pad_vision_heads", and_with_all=True)
def test_heads_are_padded_in_the_weights_unless_switched_off(target, without):
    environment = switched_off(without) or {"DLPATCH_ENABLE": PADDING}
    options = Options(checkpoint("qwen2_vl"), cache_tokens=2048, max_length=512, environment=environment)
    width = 2 * (80 if without else 128)
    with target.offline(options) as engine:
        assert engine.run(tower_shapes) == ((3 * width, 160), (160, width))


@pytest.mark.on_host
def test_deepseeks_projections_stay_packed_while_their_rope_rows_move(run_scenario):
    packed = run_scenario("quantised.answers_and_stays_packed", "modelslim_deepseek")
    attention = "model.layers.1.self_attn"
    assert {f"{attention}.q_b_proj", f"{attention}.kv_a_proj_with_mqa"} <= packed


@pytest.mark.long
@pytest.mark.on_host
def test_awq_runs_in_the_dtype_that_is_asked_for(run_scenario):
    run_scenario("quantised.answers_and_stays_packed", "awq", "bfloat16")


@pytest.mark.long
@pytest.mark.on_host
def test_a_vision_model_loads_with_a_float_tower(run_scenario):
    run_scenario("quantised.a_vision_model_loads_with_a_float_tower")
