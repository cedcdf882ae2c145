"""vLLM's experts behind the all-to-all ops. On A2 these need 16 ranks, so run this with `--chip A3`."""

import json
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest

from dlpatch.kernels.fallbacks import GRAPH
from tests.engines.harness.models import architectures, custom_checkpoint
from tests.engines.harness.models.quantised import QUANTISED
from tests.engines.vllm_tests.deployments.test_parallelisms import (
    ONE_FRONT_END,
    REPLICAS,
    assert_right_under_uneven_load,
)
from tests.engines.vllm_tests.ranks.layouts import OFTEN
from tests.engines.vllm_tests.starts import since, small

pytestmark = [pytest.mark.long, pytest.mark.simulator, pytest.mark.engine("vllm"), since("0.36")]
#: The least that the ops take on A3.
WIDTH = 1024


@pytest.fixture(autouse=True)
def on_a3(target):
    if (target.chip or "").upper() != "A3":
        pytest.skip("only A3 has all-to-all ops for so few ranks")


def widened(name, make):
    add_experts = partial(architectures.add_experts, hidden=WIDTH)
    with mock.patch.multiple(architectures, HIDDEN=WIDTH, add_experts=add_experts):
        return custom_checkpoint(f"wide {name}", *make())


def serve(target, model, flags, ranks=1):
    flags = [*REPLICAS, *ONE_FRONT_END, *flags]
    options = small(target, "llama", ranks=ranks, expert_parallel=True, server_arguments=flags)
    # So small a buffer leaves the longer prefills to the reference.
    options.environment.update(DLPATCH_SIMULATOR_OPTIONS="devices=4", HCCL_BUFFSIZE="2")
    return target.serve(replace(options, model=model, dtype="float16"))


def assert_sent_and_gathered(server):
    counts, fallbacks = server.observed.device_counts(), server.observed.fallbacks()
    assert counts["npu_moe_distribute_dispatch_v2"] and counts["npu_moe_distribute_combine_v2"]
    assert "HCCL_BUFFSIZE allow" in fallbacks["dispatch"]
    assert GRAPH not in fallbacks and server.observed.read("graph_steps")


def test_sequence_parallel_quantised_experts_with_mtp(target):
    recipe = QUANTISED["modelslim_deepseek"]
    drafts = json.dumps({"method": "deepseek_mtp", "num_speculative_tokens": 2})
    flags = ["--async-scheduling", "--speculative-config", drafts]
    with serve(target, widened("int8 deepseek", recipe), flags, ranks=2) as server:
        assert_right_under_uneven_load(server, recipe.precision("float16"))
        assert_sent_and_gathered(server)


def test_experts_that_are_balanced(target):
    flags = ["--enable-eplb", "--eplb-config", json.dumps(OFTEN)]
    with serve(target, widened("qwen3_moe", architectures.qwen3_moe), flags) as server:
        assert_right_under_uneven_load(server, server.dtype)
        assert "Rearranged experts" in server.child.output()
        assert_sent_and_gathered(server)
