"""The mp executor: no hang in many runs, and no process left when one is killed."""

import psutil
import pytest

from tests.engines.harness.checks import situations
from tests.engines.harness.text import random_prompt

pytestmark = [pytest.mark.long, pytest.mark.vendor("cpu")]

PATIENCE = 30


def two_ranks(target, without=None):
    environment = {"DLPATCH_DISABLE": f"lmdeploy.{without}"} if without else {}
    return target.offline(
        situations.small_options(target, "qwen2", "float32", ranks=2, environment=environment)
    )


def test_many_requests_cross_the_barrier_without_a_hang(target):
    """The ranks meet at a barrier every 32 messages, and each step is two."""
    with two_ranks(target) as engine:
        for run in range(20):
            situations.generate(engine, [random_prompt(9, run % 2), random_prompt(30, run % 3)], [40, 33])


@pytest.mark.parametrize("patched", [True, False])
@pytest.mark.parametrize(("victim", "patch"), [("engine", "start_rank"), ("rank", "stop_with_lost_rank")])
def test_a_killed_process_takes_the_others_with_it(target, victim, patch, patched):
    with two_ranks(target, without=None if patched else patch) as engine:
        situations.alone(engine)
        ranks = [psutil.Process(pid) for pid in engine.observed.ranks()]
        engine.child.processes()
        (engine.child.process if victim == "engine" else ranks[1]).kill()
        assert (ranks[0] not in engine.child.survivors(PATIENCE if patched else 5)) == patched


@pytest.mark.parametrize("patched", [True, False])
def test_a_killed_server_takes_its_engine_with_it(target, patched):
    environment = {} if patched else {"DLPATCH_DISABLE": "lmdeploy.exit_with_server"}
    with target.serve(
        situations.small_options(target, "qwen2", "float32", environment=environment)
    ) as server:
        engine = psutil.Process(*server.observed.ranks())
        server.child.processes()
        server.child.process.kill()
        assert (engine not in server.child.survivors(PATIENCE if patched else 5)) == patched
