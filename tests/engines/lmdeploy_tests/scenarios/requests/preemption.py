"""A request that is preempted gets the tokens that it would have got without."""

import random

import pytest

from dlpatch.engines.lmdeploy import compat
from tests.engines.harness.checks.scheduling import Capacity
from tests.engines.harness.models import checkpoint
from tests.engines.harness.text import random_prompt
from tests.engines.lmdeploy_tests.driver import engine_of
from tests.engines.lmdeploy_tests.scenarios.engine import started
from tests.engines.lmdeploy_tests.scenarios.requests.sending import ask, regex, request, together
from tests.engines.lmdeploy_tests.scenarios.scheduler_rig import Rig


def a_twin_that_is_ahead_adds_no_blocks():
    _resume_behind_a_twin(steps=14, reserved=16)
    # Here all its blocks are full.
    _resume_behind_a_twin(steps=12, reserved=0)


def _resume_behind_a_twin(steps, reserved):
    rig = Rig(Capacity(block_size=16, cache_tokens=512, step_tokens=128, step_sequences=4))
    ahead, behind = (rig.add(number, list(range(20)), max_tokens=99) for number in range(2))
    while len(rig.running) < 2:
        rig.prefill(prealloc_size=reserved)
    # A full block enters the prefix cache only when the sequence next needs room, which is not yet.
    assert ahead.num_new_tokens == behind.num_new_tokens == 1
    for _ in range(steps):
        rig.run([ahead, behind])
    rig.running[:] = [ahead]
    behind.state.deactivate()
    behind.state.evict()
    for _ in range(20):
        rig.decode()
    rig.prefill()
    blocks = list(behind.logical_blocks.get_real_blocks())
    written = blocks[(behind.num_all_ids - 1) // 16 :]
    is_shared = set(written) & set(ahead.logical_blocks.get_real_blocks())
    assert not is_shared and len(blocks) <= 4, "the twin's block was added after the sequence's own"


def the_only_request_is_computed_again_in_chunks():
    options = {"max_new_tokens": 60, "response_format": regex("( [a-f][aeiou]){30}( [g-m][aeiou]){30}")}
    with started(checkpoint("qwen2"), chunk_tokens=16) as pipeline, pytest.MonkeyPatch.context() as patched:
        plain, scheduler = ask(pipeline, **options), engine_of(pipeline).scheduler
        schedule, preempted = scheduler.schedule_running, []

        def preempt_once(running, **sizes):
            """Does what a full cache does."""
            (seq,) = running
            if preempted or seq.num_new_tokens < 10:
                return schedule(running, **sizes)
            preempted.append(seq)
            seq.state.deactivate()
            seq.state.evict()
            compat.release_blocks(seq)
            return [False]

        patched.setattr(scheduler, "schedule_running", preempt_once)
        assert ask(pipeline, **options) == plain and preempted, "the preemption changed the answer"


def a_full_cache_changes_no_answer():
    kinds = [{}, {}, {"top_k": 0, "random_seed": 1}, {"repetition_penalty": 1.5}]
    kinds.append({"response_format": regex("( [a-f][aeiou]){25}( [g-m][aeiou]){99}")})
    draw = random.Random(0)
    prompts = [random_prompt(draw.randint(5, 60), "full cache") for _ in kinds]
    drawn = [(number % len(kinds), draw.randint(20, 70)) for number in range(200)]
    sizes = {"cache_tokens": 384, "max_length": None, "max_batch": 16, "chunk_tokens": 64}
    with started(checkpoint("qwen2"), prefix_caching=True, **sizes) as pipeline:
        alone = [
            ask(pipeline, prompt, max_new_tokens=70, **kind)
            for prompt, kind in zip(prompts, kinds, strict=True)
        ]
        scheduler, resumed = engine_of(pipeline).scheduler, []
        schedule = scheduler.schedule

        def counting(is_prefill, **options):
            output = schedule(is_prefill, **options)
            resumed.extend(seq for seq in output.running if is_prefill and seq.num_new_tokens)
            return output

        scheduler.schedule = counting
        for first in range(0, len(drawn), 20):
            wave = drawn[first : first + 20]
            answers = together(
                pipeline, *(request(prompts[i], max_new_tokens=count, **kinds[i]) for i, count in wave)
            )
            for answer, (i, count) in zip(answers, wave, strict=True):
                assert answer.tokens == alone[i].tokens[:count], (kinds[i], count, answer, alone[i])
    assert resumed, "nothing was preempted"
