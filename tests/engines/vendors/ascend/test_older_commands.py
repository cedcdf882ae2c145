"""Commands that were written for older releases of vLLM, as vllm-ascend's are."""

import json
from contextlib import closing
from dataclasses import replace

import pytest

from tests.engines.harness.checks import compare
from tests.engines.harness.protocol import Sampling
from tests.engines.harness.running.network import free_port
from tests.engines.harness.running.processes import Child, EngineError
from tests.engines.harness.text import random_prompt
from tests.engines.vllm_tests.starts import small

pytestmark = [pytest.mark.long, pytest.mark.engine("vllm"), pytest.mark.newest]
LOADER = ["--model-loader-extra-config", json.dumps({"enable_multithread_load": "true"})]


def assert_serves(target, options):
    with target.serve(options) as server:
        prompt = random_prompt(20, "older")
        (answer,) = server.endpoint("completions").complete(prompt, Sampling(4, logprobs=3))
        compare.assert_greedy(server.model, prompt, answer, server.dtype)
        return server.child.output()


def test_a_single_replica_with_a_rank_and_a_loosely_written_loader(target):
    flags = ["--data-parallel-rank", "0", *LOADER, "--safetensors-load-strategy", "prefetch"]
    options = small(target, "qwen3_moe", server_arguments=flags)
    assert "`safetensors_load_strategy` has no effect" in assert_serves(target, options)
    with pytest.raises(EngineError, match="can only be set when data_parallel_size > 1"):
        assert_serves(target, replace(options, environment={"DLPATCH_DISABLE": "ascend_vllm.older_commands"}))


def test_a_first_node_with_the_start_rank_0_takes_headless_nodes(target):
    flags = ["--data-parallel-size", "2", "--data-parallel-size-local", "1"]
    flags += ["--data-parallel-address", "127.0.0.1", "--data-parallel-rpc-port", str(free_port())]
    first, second = (
        small(target, "qwen3_moe", server_arguments=[*flags, "--data-parallel-start-rank", *more])
        for more in (["0", "--api-server-count", "1"], ["1", "--headless"])
    )
    command = target.command(*target.driver.server_command(second, free_port()))
    with closing(Child(command, target.environment(ASCEND_RT_VISIBLE_DEVICES="1"))):
        assert_serves(target, first)
