"""Starts an engine in this process, and asks it for answers."""

import asyncio
import contextlib
from concurrent.futures import wait
from dataclasses import replace
from unittest import mock

import pytest

import dlpatch
from dlpatch.engines.lmdeploy.runner.lengths import CountedLengths
from tests.engines.harness.checks import compare
from tests.engines.harness.models import checkpoint
from tests.engines.harness.protocol import Options, Request, Sampling
from tests.engines.harness.running.network import free_port
from tests.engines.harness.text import random_prompt
from tests.engines.lmdeploy_tests.driver import (
    async_engine_of,
    complete,
    driver,
    engine_of,
    generation_config,
    outputs,
)

PROMPT = random_prompt(20, "scenario")
# Only an engine that hangs takes this long.
SECONDS_TO_WAIT = 30


def patch_states():
    return {patch.id: patch.state for patch in dlpatch.status().patches}


@contextlib.contextmanager
def started(model, cache_tokens=512, dtype="float32", max_length=256, **options):
    pipeline = driver.start(
        Options(model, dtype, max_length=max_length, cache_tokens=cache_tokens, **options)
    )
    yield pipeline
    # Not after a failure, because closing an engine whose loop is stuck would hang.
    driver.stop(pipeline)


def on_loop(pipeline, coroutine, failure="the engine did not answer"):
    """Runs the coroutine on the pipeline's event loop. It fails with `failure` if that takes too long."""
    future = asyncio.run_coroutine_threadsafe(coroutine, pipeline.internal_thread.loop)
    assert wait([future], SECONDS_TO_WAIT).done, failure
    return future.result()


def answer(pipeline, prompt=PROMPT, **sampling):
    return on_loop(pipeline, complete(async_engine_of(pipeline), Request(prompt, Sampling(**sampling))))


def answer_parts(pipeline, tokens, **config_fields):
    config = replace(generation_config(Sampling(tokens)), **config_fields)
    return on_loop(pipeline, outputs(async_engine_of(pipeline), PROMPT, config))


def cancel_after(pipeline, tokens, prompt):
    """Sends a request, and cancels it once so many of its tokens are in the cache."""
    sessions = engine_of(pipeline).scheduler.sessions

    def has_got_there():
        return any(
            seq.num_history_ids >= tokens for own in sessions.values() for seq in own.sequences.values()
        )

    async def send_and_cancel():
        task = asyncio.ensure_future(complete(async_engine_of(pipeline), Request(prompt, Sampling(100))))
        while not has_got_there():
            await asyncio.sleep(0)
        assert task.cancel()
        while sessions:
            await asyncio.sleep(0.01)

    on_loop(pipeline, send_and_cancel())


def a_prompt_is_cancelled_between_chunks():
    with started(checkpoint("qwen2"), chunk_tokens=16) as pipeline:
        cancel_after(pipeline, 32, random_prompt(140, "cancelled"))
        compare.assert_greedy(checkpoint("qwen2"), PROMPT, answer(pipeline, logprobs=3), "float32")


def dead_node():
    return f"http://127.0.0.1:{free_port()}"


def a_miscounted_request_fails():
    take = CountedLengths.take

    def one_short(self, sequences, tokens):
        query_lens, kv_lens = take(self, sequences, tokens)
        return query_lens, [length - (tokens == 1) for length in kv_lens]

    with started(checkpoint("qwen2")) as pipeline:
        with (
            mock.patch.object(CountedLengths, "take", one_short),
            pytest.raises(Exception, match="has counted"),
        ):
            answer(pipeline)
        assert len(answer(pipeline).tokens) == 8


def generates(family="qwen2"):
    with started(checkpoint(family)) as pipeline:
        cache = engine_of(pipeline).executor.model_agent.cache_engine.gpu_cache
        assert cache[0][0].is_contiguous(), "the cache is not contiguous"
        compare.assert_greedy(checkpoint(family), PROMPT, answer(pipeline, logprobs=3), "float32")
