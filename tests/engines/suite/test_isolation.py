"""A prefill that reads the cache runs alone, end to end, over a kernel that refuses anything else."""

import threading
from contextlib import suppress
from dataclasses import replace

import pytest

from tests.engines.harness.checks import situations
from tests.engines.harness.running.observations import MIXED_BATCH, mixed, prefills
from tests.engines.harness.running.processes import EngineError
from tests.engines.harness.text import random_prompt

pytestmark = pytest.mark.needs("isolation")


def strict_options(target, switch):
    """Returns options with a kernel that refuses mixed batches, for a mixture of experts."""
    environment = {"SUITE_REFUSE_MIXED": "1", switch: f"{target.engine}.isolate_cached_prefill"}
    if target.simulate:
        environment["DLPATCH_SIMULATOR_OPTIONS"] = "refuse_mixed_batch=1"
    options = situations.small_options(target, "qwen3_moe", target.dtypes[0], environment=environment)
    # SGLang charges each prefill whole blocks: a step needs room for two, and the cache for six steps.
    chunk = max(options.chunk_tokens, 2 * target.smallest_block)
    return replace(options, chunk_tokens=chunk, cache_tokens=max(options.cache_tokens, 6 * chunk))


@pytest.fixture
def engine(target):
    return target.shared(target.offline, strict_options(target, "DLPATCH_ENABLE"))


def test_prefix_hits_later_turns_and_later_chunks_run_alone(engine):
    steps = situations.cached_prefills_in_a_crowd(engine)
    assert sum(part.cached > 0 for part in prefills(steps)) >= 3, steps
    assert not mixed(steps)


def test_fresh_prefills_still_batch(engine):
    # Requests reach the scheduler one by one, so it may take a few tries until two wait together.
    for attempt in range(5):
        prompts = [random_prompt(length, f"fresh {attempt}") for length in range(8, 16)]
        if any(len(prefills([step])) > 1 for step in situations.generate(engine, prompts, [3] * 8)):
            return
    pytest.fail("no step had two fresh prefills")


@pytest.mark.long
def test_resumed_sequences_run_alone(engine):
    situations.preemption(engine)
    assert not mixed(engine.observed.steps())


@pytest.mark.long
def test_without_the_patch_the_kernel_refuses(target):
    with target.offline(strict_options(target, "DLPATCH_DISABLE")) as engine:
        finished = threading.Event()

        def end_the_engine_once_refused():
            """Some engines would wait for their dead worker for ever."""
            while not finished.wait(0.5):
                if engine.observed.read("refusals"):
                    engine.child.process.kill()

        watcher = threading.Thread(target=end_the_engine_once_refused)
        watcher.start()
        try:
            with suppress(EngineError, AssertionError):
                situations.cached_prefills_in_a_crowd(engine)
        finally:
            finished.set()
            watcher.join()
        assert MIXED_BATCH in engine.observed.read("refusals")
