"""Expert load balancing: experts move, and the tokens are the same before, during and after."""

import pytest

from tests.engines.harness.checks import compare, situations
from tests.engines.harness.running.processes import EngineError
from tests.engines.harness.text import random_prompt
from tests.engines.suite import quantised
from tests.engines.suite.features import ranks
from tests.engines.suite.features.ranks import Layout, laid_out

# lmdeploy places its experts once, at the start.
pytestmark = [pytest.mark.long, pytest.mark.engine("sglang", "vllm"), pytest.mark.needs("expert_parallel")]
TWO_RANKS = Layout(tensor=2, experts=True, balanced=True)


def moves_and_stays_right(target, options, precision=None):
    with target.offline(laid_out(target, options, TWO_RANKS)) as engine:
        for turn in range(3):
            prompts = [random_prompt(length, f"balanced {turn}") for length in (3, 40, 150)]
            answers = situations.answer(engine, prompts, [20] * 3, 3)
            compare.assert_all_greedy(engine.model, answers, precision or engine.dtype)
        ranks.assert_experts_moved(engine)
        ranks.assert_replayed(target, engine)
        return engine.observed.ops()


def test_float_experts(target):
    moves_and_stays_right(target, "qwen3_moe")


@pytest.mark.needs("modelslim")
def test_packed_experts(target):
    assert "quantised_experts" in moves_and_stays_right(target, *ranks.int8_deepseek(target))


@pytest.mark.needs("data_parallel")
def test_replicas_under_uneven_load(target):
    with ranks.serve(target, "qwen3_moe", Layout(replicas=2, experts=True, balanced=True)) as server:
        for _ in range(2):
            ranks.assert_right_under_uneven_load(server, server.dtype, ranks.spelling(target).on_replica)
        ranks.assert_experts_moved(server)


@pytest.mark.on_host
@pytest.mark.needs("modelslim")
def test_layers_of_different_formats_are_refused(target):
    options = laid_out(target, quantised.options_for(target, "modelslim_moe"), TWO_RANKS)
    with pytest.raises(EngineError) as refusal, target.offline(options):
        pass
    assert "format differs between layers" in str(refusal.value)
