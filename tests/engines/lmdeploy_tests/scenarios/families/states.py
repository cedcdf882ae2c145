"""Recurrent states: their slots and their memory."""

import asyncio
from unittest import mock

import pytest

from dlpatch.engines.shared import active
from dlpatch.errors import UnsupportedError
from tests.engines.harness.checks import compare
from tests.engines.harness.models import checkpoint
from tests.engines.harness.protocol import Request, Sampling
from tests.engines.harness.text import random_prompt
from tests.engines.lmdeploy_tests.driver import async_engine_of, complete, engine_of
from tests.engines.lmdeploy_tests.scenarios.engine import PROMPT, answer, cancel_after, on_loop, started


def assert_right(pipeline, prompt=PROMPT, tokens=8):
    completion = answer(pipeline, prompt, max_tokens=tokens, logprobs=3)
    compare.assert_greedy(checkpoint("qwen3_next"), prompt, completion, "float32")


def each_layers_states_are_contiguous():
    with started(checkpoint("qwen3_next"), max_batch=2) as pipeline:
        for states in engine_of(pipeline).executor.model_agent.state_cache_engine.state_caches:
            assert states[:, 0].is_contiguous()
        assert_right(pipeline)


def a_preempted_sequence_takes_no_token_twice():
    with started(checkpoint("qwen3_next"), max_batch=2) as pipeline:
        scheduler = engine_of(pipeline).scheduler
        schedule, preempted = scheduler.schedule_running, []

        def preempt_once(running, **sizes):
            """Does what a full cache does, if no other sequence then takes the blocks."""
            if preempted or running[0].num_new_tokens < 5:
                return schedule(running, **sizes)
            preempted.extend(running)
            scheduler.preempt_seqs(running)
            return [False]

        scheduler.schedule_running = preempt_once
        assert_right(pipeline, tokens=16)
        assert preempted


def a_cancelled_request_leaves_its_slot_clean():
    with started(checkpoint("qwen3_next"), max_batch=1, chunk_tokens=16) as pipeline:
        # The first is cancelled between two chunks, and the second while it decodes.
        for progress, length in ((32, 140), (30, 20)):
            cancel_after(pipeline, progress, random_prompt(length, "cancelled"))
            assert engine_of(pipeline).scheduler.state_manager.get_num_runtime_states() == 0
            assert_right(pipeline, PROMPT[:1])
            assert_right(pipeline)


def the_states_fit_the_memory():
    model, device = checkpoint("qwen3_next"), active.context().device
    with started(model, max_batch=2) as pipeline:
        slot = engine_of(pipeline).executor._get_state_cache_mem() // 4
    # Beside those of the batch, one slot is for padding and one for a prompt in chunks.
    with (
        mock.patch.object(type(device), "default_cache_bytes", return_value=4 * slot),
        started(model) as pipeline,
    ):
        assert engine_of(pipeline).cache_config.num_state_caches == 4, "the batch was not lowered"

        async def answer_all(prompts):
            requests = (Request(prompt, Sampling(6, logprobs=3)) for prompt in prompts)
            return await asyncio.gather(*(complete(async_engine_of(pipeline), each) for each in requests))

        prompts = [random_prompt(5 + number, "more than slots") for number in range(8)]
        answers = on_loop(pipeline, answer_all(prompts))
        compare.assert_all_greedy(model, list(zip(prompts, answers, strict=True)), "float32")
    with (
        mock.patch.object(type(device), "memory", return_value=(50 * slot, 100 * slot)),
        pytest.raises(UnsupportedError, match=r"states for a batch of 64 .* Lower `max_batch_size`"),
        started(model, max_batch=64),
    ):
        pass
