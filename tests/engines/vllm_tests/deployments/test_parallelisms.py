"""Tensor, data and expert parallelism together, with the features that large deployments add."""

import json
from dataclasses import replace

import pytest

from dlpatch.kernels.fallbacks import GRAPH
from tests.engines.harness.running.network import free_port
from tests.engines.harness.running.processes import Child
from tests.engines.suite import quantised
from tests.engines.suite.features.ranks import assert_right_under_uneven_load
from tests.engines.vllm_tests.driver import metric
from tests.engines.vllm_tests.starts import since, small

pytestmark = [pytest.mark.long, since("0.35")]
REPLICAS = ["--data-parallel-size", "2"]
ONE_FRONT_END = ["--api-server-count", "1"]


def test_everything_at_once(target):
    name = "modelslim_deepseek"
    drafts = json.dumps({"method": "deepseek_mtp", "num_speculative_tokens": 2})
    flags = [*REPLICAS, *ONE_FRONT_END, "--async-scheduling", "--speculative-config", drafts]
    options = quantised.options_for(target, name, ranks=2, expert_parallel=True, server_arguments=flags)
    if target.simulate:
        options.environment["DLPATCH_SIMULATOR_OPTIONS"] = "devices=4"
    with target.serve(options) as server:
        recipe, dtype = quantised.split(name)
        assert_right_under_uneven_load(server, recipe.precision(dtype))
        assert all(metric(server.url, "vllm:spec_decode_num_accepted_tokens_total"))
        assert "quantised_experts" in server.observed.ops()
        if target.simulate:
            assert GRAPH not in server.observed.fallbacks() and server.observed.read("graph_steps")


@pytest.mark.parametrize(("family", "expert_parallel"), [("qwen3_moe", False), ("qwen3_next", True)])
def test_replicas_that_are_started_apart(target, family, expert_parallel):
    flags = [*REPLICAS, "--data-parallel-size-local", "1", "--data-parallel-address", "127.0.0.1"]
    flags += ["--data-parallel-rpc-port", str(free_port())]
    options = small(target, family, ranks=2, expert_parallel=expert_parallel)
    headless = replace(options, server_arguments=[*flags, "--headless", "--data-parallel-start-rank", "1"])
    command = target.command(*target.driver.server_command(headless, free_port()))
    second = Child(command, target.environment() | target.driver.environment(options))
    try:
        with target.serve(replace(options, server_arguments=[*flags, *ONE_FRONT_END])) as server:
            assert_right_under_uneven_load(server, server.dtype)
    finally:
        second.close()


@since("0.36")
def test_experts_that_are_looked_up_by_token_serve_the_other_replicas_tokens(target):
    flags = [*REPLICAS, *ONE_FRONT_END, "--tokenizer-mode", "hf"]
    options = small(target, "deepseek_v4", expert_parallel=True, server_arguments=flags, cache_tokens=None)
    options.server_arguments.extend(["--num-gpu-blocks-override", "24"])
    with target.serve(options) as server:
        assert_right_under_uneven_load(server, server.dtype)
