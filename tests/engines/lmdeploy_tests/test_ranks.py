"""The processes of one machine: ranks do not hang, and no process is left when another is killed."""

import sys
import time
from dataclasses import replace

import psutil
import pytest

from tests.engines.guarantees.machine.starts import (
    GIB,
    as_users_start,
    beyond_loopback,
    cache_bytes,
    pretending,
)
from tests.engines.guarantees.weights import checkpoints
from tests.engines.harness.checks import situations
from tests.engines.harness.protocol import Sampling
from tests.engines.harness.running.processes import Child
from tests.engines.harness.text import random_prompt
from tests.engines.lmdeploy_tests.driver import before
from tests.engines.lmdeploy_tests.switching import each_without, switched_off

pytestmark = [pytest.mark.long, pytest.mark.on_host]

before_0_14 = pytest.mark.skipif(
    not before("0.14"), reason="Later servers notice that their engine has ended."
)


def options(target, without, **changes):
    return situations.small_options(target, "qwen2", "float32", environment=switched_off(without), **changes)


def two_ranks(target, without=None):
    return target.offline(options(target, without, ranks=2))


def assert_ends_only_with_the_patch(child, killed, other, without):
    child.processes()
    killed.kill()
    has_ended = other not in child.survivors(5 if without else 30)
    assert has_ended == (without is None)


def test_many_requests_cross_the_barrier_without_a_hang(target):
    """The ranks meet at a barrier every 32 messages, and each step is two."""
    with two_ranks(target) as engine:
        for run in range(20):
            situations.generate(engine, [random_prompt(9, run % 2), random_prompt(30, run % 3)], [40, 33])


@each_without("bind_rank", and_with_all=True)
def test_ranks_divide_the_hosts_memory(target, without):
    start = replace(
        options(target, None, ranks=2),
        cache_tokens=None,
        engine_arguments={"cache_max_entry_count": 0.1},
        environment=switched_off(without) | pretending(4 * GIB),
    )
    with target.offline(start) as engine:
        situations.alone(engine)
        assert round(cache_bytes(engine) / (0.4 * GIB)) == (2 if without else 1)


@each_without("ranks_on_loopback")
def test_gloo_listens_on_the_machines_address(target, without):
    with as_users_start(target), two_ranks(target, without) as engine:
        assert beyond_loopback(engine.child.processes())


@each_without("exit_with_parent", and_with_all=True)
def test_a_killed_engine_takes_its_ranks_with_it(target, without):
    with two_ranks(target, without) as engine:
        situations.alone(engine)
        rank = psutil.Process(engine.observed.ranks()[0])
        assert_ends_only_with_the_patch(engine.child, engine.child.process, rank, without)


@each_without("stop_with_lost_rank", and_with_all=True)
def test_a_killed_rank_takes_the_other_with_it(target, without):
    with two_ranks(target, without) as engine:
        situations.alone(engine)
        first, second = map(psutil.Process, engine.observed.ranks())
        assert_ends_only_with_the_patch(engine.child, second, first, without)


@each_without("exit_with_parent", and_with_all=True)
def test_a_killed_server_takes_its_engine_with_it(target, without):
    with target.serve(options(target, without)) as server:
        engine = psutil.Process(*server.observed.ranks())
        assert_ends_only_with_the_patch(server.child, server.child.process, engine, without)


@before_0_14
@each_without("stop_with_lost_engine", and_with_all=True)
def test_a_killed_engine_takes_its_server_with_it(target, without):
    with target.serve(options(target, without)) as server:
        engine, main = psutil.Process(*server.observed.ranks()), psutil.Process(server.child.process.pid)
        assert_ends_only_with_the_patch(server.child, engine, main, without)


@before_0_14
@each_without("leave_control_c_to_server", and_with_all=True)
def test_the_engine_outlasts_control_c_while_a_request_is_open(target, without):
    with target.serve(options(target, without)) as server:
        server.client = server.client.with_options(timeout=15)
        chunks = server.endpoint("chat").create(random_prompt(10, "interrupted"), Sampling(300), stream=True)
        next(chunks)
        server.press_control_c()
        try:
            endings = [choice.finish_reason for chunk in chunks for choice in chunk.choices]
        except Exception as error:  # Its class depends on the HTTP library that openai uses.
            assert without and "Timeout" in type(error).__name__
        else:
            assert ("length" in endings) == (without is None)


@each_without("stop_with_failed_rank", and_with_all=True)
def test_the_engine_ends_when_its_ranks_refuse_the_checkpoint(target, without):
    model = checkpoints.without("qwen3", "lm_head.weight")
    config = "lmdeploy.PytorchEngineConfig(tp=2, num_gpu_blocks=32)"
    script = f"import dlpatch, lmdeploy; lmdeploy.pipeline({str(model)!r}, backend_config={config})"
    child = Child([sys.executable, "-c", script], target.environment(**switched_off(without)))
    try:
        child.wait_for(lambda: time.sleep(0.2) or "has no values for" in child.output(), "the refusal")
        assert bool(child.survivors(10 if without else 60)) == bool(without), child.output()
        assert child.process.poll() == (None if without else 1)
    finally:
        child.close()
