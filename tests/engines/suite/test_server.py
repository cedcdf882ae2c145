"""The engine's own server under `dlpatch run`, through the official openai client."""

import time

import pytest

from dlpatch.engines.shared.features import SAMPLING
from tests.engines.harness.checks import compare, sampling
from tests.engines.harness.models import checkpoint
from tests.engines.harness.protocol import Options, Sampling
from tests.engines.harness.running import load
from tests.engines.harness.text import random_prompt

MEMORY_GROWTH = 64 << 20
ENDLESS = Sampling(max_tokens=900)

both_endpoints = pytest.mark.parametrize("interface", ["chat", "completions"])


@pytest.fixture
def server(target):
    sizes = {"chunk_tokens": 128, "cache_tokens": 4096, "max_length": 1024, "max_batch": 32}
    prefix_caching = not target.driver.cache_in_use_counts_prefixes
    return target.shared(
        target.serve, Options(checkpoint("llama"), target.dtypes[0], prefix_caching=prefix_caching, **sizes)
    )


@both_endpoints
def test_whole_and_streamed_answers_are_greedy(server, interface):
    api, words = server.endpoint(interface), random_prompt(25, "served")
    for completion in (*api.complete(words, Sampling(12)), api.stream(words, Sampling(12))):
        assert (len(completion.tokens), completion.finish_reason) == (12, "length")
        compare.assert_greedy(server.model, api.prompt(words), completion, server.dtype)
    usage = api.create(words, Sampling(5)).usage
    assert (usage.prompt_tokens, usage.completion_tokens) == (len(api.prompt(words)), 5)


@pytest.mark.parametrize(
    ("interface", "option"),
    [("chat", option) for option in SAMPLING if option != "prompt_logprobs"]
    + [("completions", option) for option in ("stop", "logprobs", "prompt_logprobs")]
    + [
        pytest.param("completions", option, marks=pytest.mark.long)
        for option in SAMPLING
        if option not in ("stop", "logprobs", "prompt_logprobs")
    ],
)
def test_sampling(server, interface, option):
    sampling.check(server.endpoint(interface), option)


@both_endpoints
def test_a_cancelled_request_stops_and_frees_its_cache(server, interface):
    server.wait_until_cache_is_free()
    with server.observed.watch() as steps:
        with server.endpoint(interface).create(
            random_prompt(10, "cancelled"), ENDLESS, stream=True
        ) as chunks:
            for _ in zip(range(3), chunks, strict=False):
                pass
        settled = None
        while settled != (settled := len(server.observed.steps())):
            time.sleep(1)
        server.wait_until_cache_is_free()
    assert 0 < len(steps) < ENDLESS.max_tokens - 1


def test_the_driver_sees_cache_in_use(server):
    """Without this, a driver that always answered 0 would pass the other tests."""

    def in_use_during_a_request():
        with server.endpoint("chat").create(random_prompt(200, "held"), Sampling(700), stream=True) as chunks:
            return any(server.cache_in_use() for number, _ in enumerate(chunks) if number % 10 == 2)

    server.child.wait_for(in_use_during_a_request, "any cache was reported in use", 120)


def test_load(server):
    """The first round touches the cache and fills the allocators. The second must need nothing more."""
    memory = []
    for seed in (1, 2):
        load.run_load(server, seed)
        server.wait_until_cache_is_free()
        memory.append(sum(process.memory_info().rss for process in server.child.processes()))
    assert memory[1] - memory[0] < MEMORY_GROWTH


def test_control_c_leaves_no_process(server):
    with server.endpoint("chat").create(
        random_prompt(10, "interrupted"), Sampling(40), stream=True
    ) as chunks:
        next(chunks)
        server.press_control_c()
    assert server.child.survivors(seconds=120) == []
