"""Expert load balancing: the tokens are the same before, during and after a rebalance."""

import json
from dataclasses import replace

import pytest

from dlpatch.kernels.fallbacks import GRAPH
from tests.engines.harness.checks import compare, situations
from tests.engines.harness.models import custom_checkpoint
from tests.engines.harness.models.quantised import QUANTISED, modelslim
from tests.engines.harness.running.processes import EngineError
from tests.engines.harness.text import random_prompt
from tests.engines.suite import quantised
from tests.engines.vllm_tests.deployments.test_parallelisms import (
    ONE_FRONT_END,
    REPLICAS,
    assert_right_under_uneven_load,
)
from tests.engines.vllm_tests.starts import since, small

pytestmark = [pytest.mark.long, since("0.36")]
OFTEN = {"num_redundant_experts": 2, "window_size": 4, "step_interval": 12}
ARGUMENTS = {"enable_eplb": True, "eplb_config": OFTEN}
DRAFTS = {"method": "deepseek_mtp", "num_speculative_tokens": 1}


def placement_in_worker(worker):
    return [
        state.physical_to_logical_map.tolist()
        for state in worker.model_runner.eplb_state.model_states.values()
    ]


def placement(engine):
    return engine.collective_rpc(placement_in_worker)[0]


def two_ranks(options, **arguments):
    environment = options.environment | {"VLLM_ALLOW_INSECURE_SERIALIZATION": "1"}
    arguments = options.engine_arguments | ARGUMENTS | arguments
    return replace(
        options, ranks=2, expert_parallel=True, engine_arguments=arguments, environment=environment
    )


def assert_moves_and_stays_right(target, engine, precision):
    placements = [engine.run(placement)]
    for turn in range(2):
        prompts = [random_prompt(length, f"balanced {turn}") for length in (3, 40, 150)]
        compare.assert_all_greedy(engine.model, situations.answer(engine, prompts, [20] * 3, 3), precision)
        placements.append(engine.run(placement))
    # The model's and the drafter's.
    assert all(first != second != third for first, second, third in zip(*placements, strict=True))
    if target.simulate:
        assert GRAPH not in engine.observed.fallbacks() and engine.observed.read("graph_steps")


def int8_deepseek(target):
    recipe = QUANTISED["modelslim_deepseek"]
    recipe = replace(recipe, plan={".*kv_b_proj": None, ".*": modelslim.W8A8_DYNAMIC})
    model = custom_checkpoint("balanced int8", *recipe("float16"))
    return replace(quantised.options_for(target, "modelslim_deepseek"), model=model), recipe.precision(
        "float16"
    )


def test_float_experts(target):
    with target.offline(two_ranks(small(target, "qwen3_moe"))) as engine:
        assert_moves_and_stays_right(target, engine, engine.dtype)


def test_packed_experts_with_mtp(target):
    options, precision = int8_deepseek(target)
    with target.offline(two_ranks(options, speculative_config=DRAFTS)) as engine:
        assert_moves_and_stays_right(target, engine, precision)
        assert "quantised_experts" in engine.observed.ops()


def test_replicas_under_uneven_load(target):
    flags = [*REPLICAS, *ONE_FRONT_END, "--enable-eplb", "--eplb-config", json.dumps(OFTEN)]
    with target.serve(small(target, "qwen3_moe", expert_parallel=True, server_arguments=flags)) as server:
        assert_right_under_uneven_load(server, server.dtype)
        assert "Rearranged experts" in server.child.output()


@pytest.mark.on_host
def test_layers_of_different_formats_are_refused(target):
    options = two_ranks(quantised.options_for(target, "modelslim_moe"))
    with pytest.raises(EngineError, match="format differs between layers"), target.offline(options):
        pass


@pytest.mark.on_host
@pytest.mark.parametrize(
    ("patch", "error"),
    [("packed_expert_rows", "get_expert_weights"), ("load_redundant_experts", "no values for")],
)
def test_the_start_fails_without(target, patch, error):
    options = two_ranks(int8_deepseek(target)[0], speculative_config=DRAFTS)
    options.environment["DLPATCH_DISABLE"] = f"vllm.{patch}"
    with pytest.raises(EngineError, match=error), target.offline(options):
        pass
