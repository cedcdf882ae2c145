"""Expert, data and pipeline parallelism, alone and together. `quantised/` has packed experts on two ranks."""

import pytest

from dlpatch.kernels.fallbacks import GRAPH
from tests.engines.harness.checks import situations
from tests.engines.suite import quantised
from tests.engines.suite.features import ranks
from tests.engines.suite.features.ranks import Layout, laid_out

pytestmark = pytest.mark.long
# `lmdeploy_tests/parallel/` has these layouts offline, which takes half the processes.
served = pytest.mark.engine("sglang", "vllm")
needs = pytest.mark.needs


@needs("expert_parallel")
@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3", "gpt_oss"])
def test_two_ranks_share_out_the_experts(target, family):
    with target.offline(laid_out(target, family, Layout(tensor=2, experts=True))) as engine:
        situations.batched(engine)
        situations.chunked_prefill(engine)
        assert len(engine.observed.ranks()) == 2
        ranks.assert_replayed(target, engine)


def serves_uneven_loads(target, options, layout, precision=None):
    with ranks.serve(target, options, layout) as server:
        on_replica = ranks.spelling(target).on_replica
        ranks.assert_right_under_uneven_load(server, precision or server.dtype, on_replica)
        assert len(server.observed.ranks()) == layout.ranks
        ranks.assert_replayed(target, server)
        return server.observed.ops()


@served
@needs("data_parallel")
def test_whole_replicas(target):
    serves_uneven_loads(target, "llama", Layout(replicas=2))


@served
@needs("data_parallel")
@needs("expert_parallel")
@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3", "qwen3_next"])
def test_replicas_that_share_out_the_experts(target, family):
    ops = serves_uneven_loads(target, family, Layout(replicas=2, experts=True))
    assert {"dispatch", "combine"} <= ops


@served
@needs("data_parallel")
@needs("expert_parallel")
@needs("modelslim")
def test_tensor_data_and_expert_parallelism_with_packed_experts(target):
    recipe, dtype = quantised.split("modelslim_deepseek")
    options, layout = quantised.options_for(target, "modelslim_deepseek"), Layout(2, 2, experts=True)
    ops = serves_uneven_loads(target, options, layout, recipe.precision(dtype))
    assert {"dispatch", "combine", "quantised_experts"} <= ops


@needs("pipeline_parallel")
@pytest.mark.parametrize("family", ["llama", "deepseek_v3"])
def test_two_stages(target, family):
    with target.offline(laid_out(target, family, Layout(stages=2))) as engine:
        situations.alone(engine)
        situations.generate(engine, *crowd())
        situations.prefix_caching(engine)
        situations.chunked_prefill(engine)
        assert len(engine.observed.ranks()) == 2
        if target.decodes_in_graphs:
            assert GRAPH not in engine.observed.fallbacks()
            assert all(engine.observed.read("graph_steps", rank) for rank in engine.observed.ranks())


def crowd():
    """Returns prompts and lengths that keep several batches under way in a pipeline."""
    return [list(range(300, 303 + 9 * index)) for index in range(6)], [20, 9, 14, 24, 12, 5]
