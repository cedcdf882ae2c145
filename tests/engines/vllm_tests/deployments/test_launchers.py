"""Data-parallel replicas that are started by separate commands, behind several front ends, or by Ray."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from textwrap import dedent

import pytest

from dlpatch.vendors import registry
from tests.engines.harness.checks import compare
from tests.engines.harness.protocol import Sampling
from tests.engines.harness.running import ray_cluster
from tests.engines.harness.running.network import free_port
from tests.engines.harness.running.processes import TIMEOUT
from tests.engines.harness.text import random_prompt
from tests.engines.vllm_tests.deployments.test_parallelisms import (
    ONE_FRONT_END,
    REPLICAS,
    assert_right_under_uneven_load,
)
from tests.engines.vllm_tests.starts import since, small

pytestmark = [pytest.mark.long, since("0.35")]


def moe(target, flags, **environment):
    return small(target, "qwen3_moe", expert_parallel=True, server_arguments=flags, environment=environment)


def ask(server, length):
    prompt = random_prompt(length, "apart")
    return prompt, server.endpoint("completions").complete(prompt, Sampling(12, logprobs=3))[0]


def test_a_server_for_each_replica(target):
    flags = [*REPLICAS, "--data-parallel-address", "127.0.0.1", "--data-parallel-rpc-port", str(free_port())]
    with ExitStack() as stack, ThreadPoolExecutor(4) as pool:

        def start(rank):
            # Each server takes the first device that it sees.
            own = {} if target.is_host else {registry.load(target.vendor).visible_devices_variable: str(rank)}
            options = moe(target, [*flags, "--data-parallel-rank", str(rank)], **own)
            return stack.enter_context(target.serve(options))

        # Neither answers before the other is up.
        first, second = pool.map(start, range(2))
        # The idle replica's experts must serve the other's tokens.
        answers = [ask(second, 31), ask(first, 9)]
        answers += pool.map(ask, (first, second, first, first), (5, 52, 99, 146))
        compare.assert_all_greedy(first.model, answers, first.dtype)


def test_two_front_ends(target):
    with target.serve(moe(target, [*REPLICAS, "--api-server-count", "2"])) as server:
        assert_right_under_uneven_load(server, server.dtype)
        assert "ApiServer_1" in server.child.output()


@pytest.mark.simulator
@pytest.mark.parametrize(
    ("flags", "devices"),
    [
        (["--data-parallel-backend", "ray", "--data-parallel-size-local", "1"], 1),
        # The other node has room too, but a worker there could not reach the replicas' address.
        (["--distributed-executor-backend", "ray"], 2),
    ],
    ids=["engines", "workers"],
)
def test_replicas_on_ray(target, flags, devices):
    worker, flags = {"VLLM_HOST_IP": ray_cluster.WORKER}, [*REPLICAS, *ONE_FRONT_END, *flags]
    with (
        ray_cluster.two_nodes(target, target.ray_resource, worker, devices) as environment,
        target.serve(moe(target, flags, **environment, VLLM_HOST_IP=ray_cluster.HEAD)) as server,
    ):
        assert_right_under_uneven_load(server, server.dtype)
        assert len(server.observed.ranks()) == 2


@pytest.mark.simulator
def test_ray_may_put_a_replica_anywhere_without_replica_beside_its_engine(target):
    script = """
        import dlpatch
        from vllm.config import ParallelConfig
        from vllm.v1.executor import ray_utils

        config = ParallelConfig(data_parallel_size=2, distributed_executor_backend="ray")
        ray_utils.initialize_ray_cluster(config)
        print("first bundle:", sorted(config.placement_group.bundle_specs[0]))
    """
    command, resource = target.command(sys.executable, "-c", dedent(script)), target.ray_resource
    with ray_cluster.two_nodes(target, resource, count=2) as cluster:

        def output(**more):
            variables = target.environment(**cluster, VLLM_HOST_IP=ray_cluster.HEAD, **more)
            return subprocess.check_output(command, env=variables, text=True, timeout=TIMEOUT)

        assert f"first bundle: {sorted([resource, f'node:{ray_cluster.HEAD}'])}" in output()
        assert f"first bundle: {[resource]}" in output(DLPATCH_DISABLE="vllm.replica_beside_its_engine")
