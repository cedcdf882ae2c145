"""LoRA in experts and in latent attention."""

import pytest

from dlpatch.kernels.fallbacks import GRAPH
from tests.engines.harness.running.processes import EngineError
from tests.engines.suite.features.lora.adapters import LATENT, MLP, adapter, answer_with, options

pytestmark = [pytest.mark.long, pytest.mark.needs("lora")]


@pytest.mark.engine("lmdeploy")
def test_the_layers_of_a_mixture_that_lmdeploy_can_adapt(target):
    each = adapter("deepseek_v3", 4, ("o_proj", r"(0\.mlp|shared_experts)\.(gate|up|down)_proj"))
    with target.offline(options(target, "deepseek_v3", [each])) as engine:
        answer_with(target, engine, [each, None])
    for module in ("kv_a_proj_with_mqa", "kv_b_proj", r"experts\.3\.up_proj"):
        start = options(target, "deepseek_v3", [adapter("deepseek_v3", 4, (module,))])
        with pytest.raises(EngineError, match=f"no place .*{module}"), target.offline(start):
            pass


@pytest.mark.engine("sglang")
@pytest.mark.parametrize("ranks", [1, 2])
def test_latent_attention_and_shared_experts(target, ranks):
    dense = (r"(0\.mlp|shared_experts)\.(gate|up|down)_proj",)
    adapters = [adapter("deepseek_v3", 8, LATENT), adapter("deepseek_v3", 4, ("kv_a_proj_with_mqa", *dense))]
    with target.offline(options(target, "deepseek_v3", adapters, ranks=ranks)) as engine:
        answer_with(target, engine, [*adapters, None])
        assert ranks > 1 or not target.decodes_in_graphs or GRAPH not in engine.observed.fallbacks()


@pytest.mark.engine("sglang")
@pytest.mark.parametrize(
    ("family", "ranks", "arguments"),
    [
        ("qwen3_moe", 1, {}),
        ("deepseek_v3", 2, {}),
        ("awq_moe", 1, {}),
        pytest.param("qwen3_moe", 2, {"ep_size": 2}, marks=pytest.mark.needs("expert_parallel")),
    ],
    ids=["experts", "tensor parallel", "quantised", "expert parallel"],
)
def test_adapters_of_experts_share_a_batch_with_others(target, family, ranks, arguments):
    of_attention, of_experts, of_both = adapters = [
        adapter(family, *each) for each in ((8, ("o_proj",)), (16, MLP), (8, ("o_proj", *MLP)))
    ]
    dtype = "float16" if family == "awq_moe" else None
    start = options(target, family, adapters, dtype, ranks=ranks, engine_arguments=arguments)
    with target.offline(start) as engine:
        answer_with(target, engine, [of_attention, None])
        assert dtype or "an adapter" not in engine.observed.fallbacks().get("experts", "")
        # The graph for two is captured by now.
        answer_with(target, engine, [None, of_experts])
        answer_with(target, engine, [of_both, of_experts, None, of_attention])
        assert "experts" in engine.observed.fallbacks()


@pytest.mark.engine("sglang")
def test_experts_that_share_their_outer_factors(target):
    each = adapter("qwen3_moe", 8, MLP, shares_outer=True)
    with target.offline(options(target, "qwen3_moe", [each])) as engine:
        answer_with(target, engine, [each, None])
