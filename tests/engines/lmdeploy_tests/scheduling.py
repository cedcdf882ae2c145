"""Scenarios for the prefill patch on the real scheduler."""

import pytest
from lmdeploy.pytorch.paging.scheduler import Scheduler

from tests.engines.harness.checks import scheduling
from tests.engines.harness.checks.scheduling import Capacity
from tests.engines.lmdeploy_tests.scheduler_rig import HAS_SHORT_TURNS, Rig

KNOWN = list(range(10, 50))


def workloads_keep_the_rules():
    scheduling.check_isolation(Rig, Capacity())


def workloads_break_them_without_the_patch():
    with pytest.MonkeyPatch.context() as patched:
        patched.setattr(Scheduler, "schedule", Scheduler.schedule.__wrapped__)
        scheduling.check_mixing(Rig, Capacity())


def first_prefills(rig):
    return [[part.request for part in step] for step in iter(rig.prefill, [])]


def a_prefix_shared_within_one_batch():
    rig = Rig(Capacity())
    for request, prompt in enumerate([KNOWN, [*KNOWN[:32], 7, 8], [60] * 5, [61] * 5]):
        rig.add(request, prompt, 1)
    assert first_prefills(rig) == [[0], [1], [2, 3]]


def a_later_turn_without_prefix_caching():
    """A session that keeps its blocks between turns has history that no prefix match made."""
    import numpy as np

    rig = Rig(Capacity(), prefix_caching=False)
    chat = rig.add(0, KNOWN, 9)
    rig.prefill()
    rig.scheduler.stop_session(0)
    rig.running.clear()
    rig.add(1, [60] * 5, 1)
    chat.update_token_ids(np.array([11, 12, 13]))
    chat.state.activate()
    rig.add(2, [61] * 5, 1)
    assert chat.num_history_ids > 0
    assert first_prefills(rig) == [[1], [0], [2]]


def a_stream_of_shorter_prompts_starves_nothing():
    rig = Rig(Capacity())
    rig.add(0, KNOWN, 1)
    rig.prefill()
    rig.add(1, KNOWN + [9] * 20, 1)
    turn = {"allow_long_prefill": False} if HAS_SHORT_TURNS else {}
    for request in range(2, 12):
        rig.add(request, [100 + request] * 3, 1)
        if any(part.request == 1 for part in rig.prefill(**turn)):
            return
    pytest.fail("the prefix hit never ran")
