"""Expert load balancing with a drafter, and its patches. `suite/features/ranks/` has the rest."""

from dataclasses import replace

import pytest

from dlpatch.kernels.fallbacks import GRAPH
from tests.engines.harness.checks import compare, situations
from tests.engines.harness.running.processes import EngineError
from tests.engines.harness.text import random_prompt
from tests.engines.suite.features.ranks import int8_deepseek
from tests.engines.vllm_tests.ranks.layouts import OFTEN
from tests.engines.vllm_tests.starts import since

pytestmark = [pytest.mark.long, since("0.36")]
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


def test_packed_experts_with_mtp(target):
    options, precision = int8_deepseek(target)
    with target.offline(two_ranks(options, speculative_config=DRAFTS)) as engine:
        assert_moves_and_stays_right(target, engine, precision)
        assert "quantised_experts" in engine.observed.ops()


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
