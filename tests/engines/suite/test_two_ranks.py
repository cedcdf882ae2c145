"""Tensor parallelism over two ranks, and the death of one."""

import time

import openai
import psutil
import pytest

from tests.engines.harness.checks import situations
from tests.engines.harness.models import checkpoint
from tests.engines.harness.protocol import Options, Sampling
from tests.engines.harness.text import random_prompt

pytestmark = [pytest.mark.long, pytest.mark.needs("tensor_parallel")]

SECONDS_TO_AN_ERROR = 60


@pytest.mark.parametrize("model", ["llama", "qwen3_moe", "deepseek_v3"])
def test_tokens_equal_transformers(target, model):
    with target.offline(situations.small_options(target, model, target.dtypes[0], ranks=2)) as engine:
        situations.alone(engine)
        situations.batched(engine)
        situations.prefix_caching(engine)
        situations.chunked_prefill(engine)
        assert len(engine.observed.ranks()) == 2
        if target.simulate:
            assert engine.observed.has_reduced()


def test_a_killed_rank_gives_the_client_an_error_and_leaves_no_process(target):
    # Engines keep some blocks back, so only a larger cache holds the whole context.
    options = Options(checkpoint("llama"), target.dtypes[0], cache_tokens=4096, max_length=2048, ranks=2)
    with target.serve(options) as server:
        server.client = server.client.with_options(timeout=SECONDS_TO_AN_ERROR)
        chunks = server.endpoint("chat").create(random_prompt(10, "killed"), Sampling(1900), stream=True)
        for _ in zip(range(3), chunks, strict=False):
            pass
        server.child.processes()
        psutil.Process(server.observed.ranks()[-1]).kill()
        killed = time.monotonic()
        try:
            endings = {choice.finish_reason for chunk in chunks for choice in chunk.choices} - {None}
        except Exception as error:  # an error event, or a connection that breaks
            assert not isinstance(error, openai.APITimeoutError) and "Timeout" not in type(error).__name__
        else:
            assert endings and endings <= {"error", "abort"}, "the answer was cut off without an error"
        assert time.monotonic() - killed < SECONDS_TO_AN_ERROR
        server.press_control_c()
        assert server.child.survivors(seconds=120) == []
