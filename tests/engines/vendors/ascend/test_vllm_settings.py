"""A launch command of vllm-ascend's, with its own settings."""

import os

import pytest

from tests.engines.harness.checks import compare, situations
from tests.engines.harness.models.quantised import sparse
from tests.engines.harness.running.processes import EngineError
from tests.engines.vendors.ascend.fused_ops import assert_graphs_as_asked, is_310p
from tests.engines.vllm_tests.attention import test_int8_sparse as int8
from tests.engines.vllm_tests.starts import IN_PROCESS, small

pytestmark = [pytest.mark.long, pytest.mark.engine("vllm")]


def start(target, config, **environment):
    arguments = {"additional_config": config}
    return target.offline(small(target, "llama", engine_arguments=arguments, environment=environment))


def binding(llm):
    return os.environ.get("CPU_AFFINITY_CONF")


def test_each_setting_takes_effect_or_is_reported_once(target):
    config = {"enable_cpu_binding": False, "enable_shared_expert_dp": True, "other": 1}
    with start(target, config, VLLM_ASCEND_ENABLE_MLAPO="1") as engine:
        situations.alone(engine)
        output = engine.child.output()
        for name in ("enable_shared_expert_dp", "VLLM_ASCEND_ENABLE_MLAPO", "other"):
            assert output.count(f"`{name}` has no effect") == 1, output
        assert "`enable_cpu_binding`" not in output and engine.run(binding) == "0"


def test_a_setting_that_changes_the_tokens_stops_the_start_only_with_the_patch(target):
    config = {"rl_config": {"enabled": True, "enable_batch_invariant": True}}
    with pytest.raises(EngineError, match=r"enable_batch_invariant`, which changes"), start(target, config):
        pass
    with start(target, config, DLPATCH_DISABLE="ascend_vllm.rival_settings") as engine:
        situations.alone(engine)


@pytest.mark.newest
def test_the_int8_caches_of_sparse_attention_run_on_their_ops_and_hold_more_tokens(target):
    recipe = sparse.GLM5_W8A16C8

    def started(**config):
        arguments = int8.MTP | {"additional_config": config, "kv_cache_memory_bytes": 32 << 20}
        options = int8.options_for(
            target, recipe, "float16", arguments, cache_tokens=None, environment=IN_PROCESS
        )
        return target.offline(options)

    with started(enable_sparse_sfa_c8=True, enable_sparse_li_c8="true") as engine:
        answers = int8.answers_of(engine)
        tokens, sizes = engine.run(int8.cache_of)
        assert sizes == [130, 256, 256, 656, 656, 656] and "_c8` ha" not in engine.child.output()
        assert_graphs_as_asked(target, engine)
        if not is_310p(target) and target.cann != "8.3":
            counts = engine.observed.device_counts()
            assert counts["npu_quant_lightning_indexer"] and counts["npu_kv_quant_sparse_flash_attention"]
            assert not engine.observed.fallbacks().keys() & int8.OPS
    compare.assert_all_greedy(int8.oracle(recipe), answers, "float16")
    with started() as engine:
        wide_tokens, wide_sizes = engine.run(int8.cache_of)
    assert tokens / wide_tokens == pytest.approx(sum(wide_sizes) / sum(sizes), rel=0.03)
