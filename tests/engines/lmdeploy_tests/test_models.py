"""The binder's account of each family, and model overrides."""

import pytest

from tests.engines.harness.checks import reference, situations
from tests.engines.harness.models import architectures, checkpoint, custom_checkpoint
from tests.engines.harness.protocol import Options
from tests.engines.harness.running.processes import EngineError
from tests.engines.harness.text import random_prompt
from tests.engines.lmdeploy_tests.driver import before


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


@pytest.mark.on_host
def test_alibi_has_the_published_slopes(run_scenario):
    run_scenario("families.attention.alibi_has_the_published_slopes")


@pytest.mark.long
@pytest.mark.newest
@pytest.mark.on_host
def test_recurrent_states(run_scenario):
    run_scenario("families.states.a_cancelled_request_leaves_its_slot_clean")


@pytest.mark.long
@pytest.mark.newest
@pytest.mark.parametrize("family", ["qwen3_next", "qwen3_5", "glm_moe_dsa", "gpt_oss"])
def test_two_ranks_share_out_states_indexers_and_sinks(target, family):
    with target.offline(situations.small_options(target, family, target.dtypes[0], ranks=2)) as engine:
        situations.batched(engine)
        situations.chunked_prefill(engine)


@pytest.mark.long
@pytest.mark.skipif(not before("0.18"), reason="This release runs them.")
@pytest.mark.parametrize("family", ["qwen3_next", "deepseek_v32"])
def test_an_older_release_refuses_states_and_indexers(target, family):
    config, weights = architectures.qwen2()
    fields = {"layer_types": ["linear_attention"] * 2} if family == "qwen3_next" else {"index_topk": 16}
    options = Options(custom_checkpoint(family, config | fields, weights), cache_tokens=512)
    with pytest.raises(EngineError, match=r"Install lmdeploy 0\.18 or later"), target.offline(options):
        pass
