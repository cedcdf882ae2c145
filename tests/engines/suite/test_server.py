"""The engine's own server under `dlpatch run`, through the official openai client."""

import os
import time

import pytest

from dlpatch.engines.shared.features import SAMPLING
from tests.engines.guarantees.fuzzing import client, values
from tests.engines.guarantees.fuzzing.campaign import Campaign
from tests.engines.guarantees.fuzzing.dialect import engines_with_a_dialect, load_dialect
from tests.engines.harness.checks import compare, sampling
from tests.engines.harness.models import checkpoint
from tests.engines.harness.protocol import Options, Sampling
from tests.engines.harness.running import load
from tests.engines.harness.text import random_prompt

MEMORY_GROWTH = 64 << 20
ENDLESS = Sampling(max_tokens=900)

both_endpoints = pytest.mark.parametrize("interface", ["chat", "completions"])


# Another seed draws other requests.
SEED = int(os.environ.get("SUITE_SEED", "0"))
FUZZED = engines_with_a_dialect()
fuzzed = pytest.mark.engine(*FUZZED)


def start(target, anew=False):
    if anew:
        target.release()
    options = {"chunk_tokens": 128, "cache_tokens": 4096, "max_length": values.CONTEXT, "max_batch": 32}
    options["prefix_caching"] = not target.driver.cache_in_use_counts_prefixes
    if target.engine in FUZZED:
        dialect = load_dialect(target.engine)
        options |= {"server_arguments": dialect.server_arguments, "environment": dict(dialect.environment)}
    return target.shared(target.serve, Options(checkpoint("llama"), target.dtypes[0], **options))


@pytest.fixture
def server(target):
    return start(target)


@pytest.fixture
def campaign(target):
    with client.own_addresses() as own:
        yield Campaign(lambda anew: start(target, anew), load_dialect(target.engine), own)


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


def assert_no_failure(reports):
    if reports:
        pytest.fail("\n\n".join(reports), pytrace=False)


@fuzzed
def test_every_field_and_route_is_accounted_for(campaign):
    """Say in the engine's dialect what a new field does, and refuse it in the adapter if it is ignored."""
    assert campaign.unaccounted() == []


@fuzzed
def test_no_request_ends_the_server_or_changes_its_neighbour(campaign):
    cases = [case for case in [*campaign.listed(), *campaign.drawn(SEED, 100)] if not case.is_endless()]
    with campaign.server.observed.watch() as steps:
        assert_no_failure(campaign.run(cases, SEED))
    assert max(map(len, steps)) > 1 and min(campaign.answered, campaign.refused) > len(cases) / 10


@fuzzed
@pytest.mark.long
def test_nor_does_any_edge_value_or_a_mix_of_them(campaign):
    assert_no_failure(campaign.run([*campaign.each_value(), *campaign.drawn(SEED + 1, 2000)], SEED))


@fuzzed
def test_no_call_of_another_route_does(campaign):
    assert_no_failure(campaign.call_other_routes())


def test_control_c_leaves_no_process(server):
    with server.endpoint("chat").create(
        random_prompt(10, "interrupted"), Sampling(40), stream=True
    ) as chunks:
        next(chunks)
        server.press_control_c()
    assert server.child.survivors(seconds=120) == []
