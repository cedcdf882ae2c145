"""Tensor, data and expert parallelism together, with load balancing, in the offline API."""

import json

import pytest

from dlpatch.kernels.fallbacks import GRAPH
from tests.engines.harness.checks import situations
from tests.engines.lmdeploy_tests.parallel.replicas import (
    assert_right_under_uneven_load,
    replicas,
    since_0_17,
)
from tests.engines.suite import quantised

pytestmark = [pytest.mark.long, since_0_17]


def small(target, family, **changes):
    return situations.small_options(target, family, target.exact_dtype(family), **changes)


def assert_replays(target, engines):
    if target.decodes_in_graphs and not target.is_host:
        for engine in engines:
            assert GRAPH not in engine.observed.fallbacks() and engine.observed.read("graph_steps")


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        pytest.param("deepseek_v3", {"tp": 2}, id="shared_layers"),
        pytest.param("qwen3_next", {"ep": 2, "tp": 2}, id="states", marks=pytest.mark.needs("qwen3_next")),
        pytest.param("deepseek_v3", {"ep": 4, "tp": 4}, id="all_three"),
    ],
)
def test_replicas_give_transformers_tokens(target, family, layout):
    options = small(target, family)
    with replicas(target, options, **layout) as engines:
        assert_right_under_uneven_load(engines, options.dtype)
        assert all(len(engine.observed.ranks()) == max(layout.values()) // 2 for engine in engines)
        assert {"dispatch", "combine"} <= engines[0].observed.ops()
        assert_replays(target, engines)


@pytest.mark.on_host
def test_a_layer_may_lie_on_some_of_the_replicas(target):
    with replicas(target, small(target, "deepseek_v3"), dp=4, tp=4, mlp_tp_size=2, moe_tp_size=4) as engines:
        assert_right_under_uneven_load(engines, "float32")


def test_quantised_experts_are_balanced_by_their_load(target, tmp_path):
    name = "modelslim_deepseek"
    recipe, dtype = quantised.split(name)
    config, _ = recipe.model()
    loads = [[1 + 50 * (expert % 5 == 0) for expert in range(config["n_routed_experts"])]]
    (tmp_path / "loads.json").write_text(json.dumps(loads * config["num_hidden_layers"]))
    variables = {
        "LMDEPLOY_EPLB_NUM_REDUNDANT_EXPERTS": "4",
        "LMDEPLOY_EPLB_EXPERTS_STATISTIC_FILE": str(tmp_path / "loads.json"),
    }
    options = quantised.options_for(target, name, environment=variables)
    with replicas(target, options, ep=2, enable_eplb=True) as engines:
        assert_right_under_uneven_load(engines, recipe.precision(dtype))
        held = {tuple(op["experts"]) for op in engines[1].observed.read("ops") if "experts" in op}
        places = config["n_routed_experts"] + 4
        assert held == {tuple(range(places // 2, places))}
        assert_replays(target, engines)
