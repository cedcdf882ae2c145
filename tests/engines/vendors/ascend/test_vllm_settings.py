"""A launch command of vllm-ascend's, with its own settings."""

import os

import pytest

from tests.engines.harness.checks import situations
from tests.engines.harness.running.processes import EngineError
from tests.engines.vllm_tests.starts import small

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
