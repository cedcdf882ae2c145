"""Scheduling, mostly on the real scheduler without a model."""

import pytest

from tests.engines.harness.checks import scheduling
from tests.engines.harness.checks.scheduling import Capacity
from tests.engines.harness.models import checkpoint
from tests.engines.lmdeploy_tests.scenarios.engine import (
    answer_parts,
    started,
)
from tests.engines.lmdeploy_tests.scenarios.scheduler_rig import HAS_SHORT_PREFILL_STEPS, Rig

KNOWN = list(range(10, 50))


def workloads_keep_the_rules():
    scheduling.check_isolation(Rig, Capacity())


def first_prefills(rig):
    return [[part.request for part in step] for step in iter(rig.prefill, [])]


def a_prefix_shared_within_one_batch():
    rig = Rig(Capacity())
    for request, prompt in enumerate([KNOWN, [*KNOWN[:32], 7, 8], [60] * 5, [61] * 5]):
        rig.add(request, prompt, 1)
    assert first_prefills(rig) == [[0], [1], [2, 3]]


def a_later_turn_without_prefix_caching():
    """A session that keeps its blocks between turns has cached tokens that no prefix match found."""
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
    options = {"allow_long_prefill": False} if HAS_SHORT_PREFILL_STEPS else {}
    for request in range(2, 12):
        rig.add(request, [100 + request] * 3, 1)
        if any(part.request == 1 for part in rig.prefill(**options)):
            return
    pytest.fail("the prefix hit never ran")


def blocks_reserved_ahead_leave_the_window_whole():
    from lmdeploy.pytorch.paging.block_manager.window_block_manager import WindowBlockManager

    capacity = Capacity(block_size=16, cache_tokens=512, step_tokens=128, step_sequences=4)
    seq = Rig(capacity, prefix_caching=False).add(0, list(range(81)), max_tokens=50)
    blocks = WindowBlockManager(32, 0, window_size=48)
    blocks.allocate(seq, 16)
    seq.set_step(80)
    blocks.allocate(seq, 16)
    assert seq.num_ignored_history == 80 - 48, "a block inside the window was dropped"


def an_answer_comes_in_parts():
    with started(checkpoint("qwen2")) as pipeline:
        assert len(answer_parts(pipeline, 80)) > 4, "the answer came at once"
