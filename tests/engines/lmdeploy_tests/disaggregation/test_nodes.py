"""The proxy, a prefill server and a decode server, with the cache going over TCP."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import openai
import pytest

from tests.engines.harness import text
from tests.engines.harness.checks import compare, sampling
from tests.engines.harness.models import checkpoint, custom_checkpoint
from tests.engines.harness.models.quantised.int8_cache import INT8_CACHES
from tests.engines.harness.protocol import Options, Sampling
from tests.engines.harness.running.observations import prefills
from tests.engines.harness.running.processes import EngineError
from tests.engines.harness.text import random_prompt
from tests.engines.lmdeploy_tests.cluster import cluster
from tests.engines.lmdeploy_tests.driver import before

SECONDS_TO_AN_ERROR = 30
both_endpoints = pytest.mark.parametrize("interface", ["chat", "completions"])


def options(target, family="llama", **changes):
    sizes = {"chunk_tokens": 128, "cache_tokens": 4096, "max_length": 2048, "max_batch": 8}
    return Options(checkpoint(family), target.dtypes[0], **sizes, **changes)


@pytest.fixture(scope="module")
def running(target, tmp_path_factory):
    with cluster(target, options(target), tmp_path_factory.mktemp("nodes")) as started:
        yield started


@pytest.fixture
def nodes(running):
    yield running
    print(running.output())


def assert_answers(nodes, interface, lengths=(25, 300)):
    """Whole and streamed answers are a single server's, which are transformers'."""
    api = nodes.proxy.endpoint(interface)
    for words in (random_prompt(length, "disaggregated") for length in lengths):
        for completion in (*api.complete(words, Sampling(12)), api.stream(words, Sampling(12))):
            assert (len(completion.tokens), completion.finish_reason) == (12, "length")
            compare.assert_greedy(api.model, api.prompt(words), completion, api.dtype)


def assert_disaggregated(nodes, interface, **arguments):
    with (
        nodes.nodes["Decode"].observed.watch() as decoded,
        nodes.nodes["Prefill"].observed.watch() as prefilled,
    ):
        assert_answers(nodes, interface, **arguments)
    assert prefills(prefilled) and decoded and not prefills(decoded), "the decode node ran a prefill"


def assert_idle(nodes):
    """Waits for less time than the prefill node holds a cache that nobody frees."""

    def is_idle():
        time.sleep(0.3)
        return not any(nodes.proxy.unfinished()) and not any(n.cache_in_use() for n in nodes.nodes.values())

    nodes.proxy.child.wait_for(is_idle, "the caches were free and the counts zero", 45)


@pytest.mark.parametrize("interface", ["chat", pytest.param("completions", marks=pytest.mark.long)])
def test_answers_equal_a_single_servers(nodes, interface):
    assert_disaggregated(nodes, interface)
    assert_idle(nodes)


@pytest.mark.long
@pytest.mark.parametrize("option", ["seed", "logprobs", "json_schema", "min_tokens", "repetition_penalty"])
def test_sampling_covers_the_first_token(nodes, option):
    sampling.check(nodes.proxy.endpoint("chat"), option)


@pytest.mark.long
@both_endpoints
def test_an_answer_may_end_at_its_first_token(nodes, interface):
    api, words = nodes.proxy.endpoint(interface), random_prompt(20, "first")
    (only,) = api.complete(words, Sampling(1))
    assert (len(only.tokens), only.finish_reason) == (1, "length")
    (stopped,) = api.complete(words, Sampling(9, stop=[text.decode(api.model, only.tokens)]))
    assert (stopped.text, stopped.finish_reason) == ("", "stop")


@pytest.mark.long
@pytest.mark.skipif(before("0.16"), reason="the server itself answers 200")
def test_a_bad_request_gets_its_status(nodes):
    with pytest.raises(EngineError, match=r"^400.*context length"):
        nodes.proxy.endpoint("chat").complete(random_prompt(2100, "long"), Sampling(4))
    assert_idle(nodes)


def assert_survives_cancellations(nodes, requests):
    def ask(number):
        rng = random.Random(number)
        api = nodes.proxy.endpoint(rng.choice(["chat", "completions"]))
        words = random_prompt(rng.choice([5, 70, 200]), "load")
        if number % 4 == 0:
            with api.create(words, Sampling(300), stream=True) as chunks:
                list(zip(range(rng.choice([0, 0, 3])), chunks, strict=False))
            return None
        completion = api.stream(words, Sampling(8)) if number % 2 else api.complete(words, Sampling(8))[0]
        assert len(completion.tokens) == 8
        return api.prompt(words), completion

    with ThreadPoolExecutor(16) as clients:
        answers = list(filter(None, clients.map(ask, range(requests))))
    compare.assert_all_greedy(nodes.proxy.model, answers, nodes.proxy.dtype)
    assert_idle(nodes)


@pytest.mark.long
def test_after_a_load_with_cancellations_nothing_is_held(nodes):
    assert_survives_cancellations(nodes, 96)


@pytest.mark.long
@pytest.mark.parametrize("role", ["Decode", "Prefill"])
def test_a_killed_node_gives_an_error_and_serves_again_once_it_is_back(nodes, role):
    api, node = nodes.proxy.endpoint("chat"), nodes.nodes[role]
    processes = node.child.processes()
    with ThreadPoolExecutor(1) as client:
        if role == "Prefill":
            # A prefill is over too soon to be met, so the node is frozen before it.
            for process in processes:
                process.suspend()
        steps = len(node.observed.steps())
        answer = client.submit(api.stream, random_prompt(10, "killed"), Sampling(1900))
        under_way = (
            (lambda: any(nodes.proxy.unfinished()))
            if role == "Prefill"
            else (lambda: len(node.observed.steps()) > steps + 3)
        )
        nodes.proxy.child.wait_for(lambda: time.sleep(0.02) or under_way(), "the request was under way")
        node.child.process.kill()
        for process in processes:
            if process.is_running():
                process.resume()
        with pytest.raises(openai.APIError, match="did not answer"):
            answer.result(SECONDS_TO_AN_ERROR)
    assert node.child.survivors(SECONDS_TO_AN_ERROR) == []
    nodes.start_nodes(role)
    assert_disaggregated(nodes, "chat", lengths=[25])
    assert_idle(nodes)


@pytest.mark.long
@pytest.mark.on_host
@pytest.mark.skipif(before("0.15"), reason="it has at most one of the faults")
def test_without_real_ids_chat_fails_and_completions_keep_their_cache(nodes):
    nodes.nodes["Prefill"].child.close()
    nodes.start_nodes("Prefill", DLPATCH_DISABLE="lmdeploy.chat_session_id,lmdeploy.completion_session_id")
    words = random_prompt(20, "ids")
    nodes.proxy.endpoint("completions").complete(words, Sampling(4))
    assert nodes.nodes["Prefill"].cache_in_use() or time.sleep(12) or nodes.nodes["Prefill"].cache_in_use()
    with pytest.raises(openai.InternalServerError):
        nodes.proxy.endpoint("chat").complete(words, Sampling(4))


@pytest.mark.long
def test_a_latent_cache_travels(target, tmp_path):
    with cluster(target, options(target, "deepseek_v3"), tmp_path) as nodes:
        assert_disaggregated(nodes, "completions")


@pytest.mark.long
@pytest.mark.newest
def test_an_indexers_cache_travels(target, tmp_path):
    with cluster(target, options(target, "glm_moe_dsa"), tmp_path) as nodes:
        assert_disaggregated(nodes, "completions")


@pytest.mark.long
def test_an_int8_cache_travels_beside_a_16_bit_one(target, tmp_path):
    model = custom_checkpoint("int8 cache", *INT8_CACHES["by_channel_in_one_layer"]())
    with cluster(target, replace(options(target), model=model, dtype="float16"), tmp_path) as nodes:
        assert_disaggregated(nodes, "completions")


@pytest.mark.long
@pytest.mark.on_host
def test_the_hybrid_strategy_equals_a_single_server(target, tmp_path):
    with cluster(target, options(target), tmp_path, "Hybrid", ["Hybrid"]) as nodes:
        for interface in ("chat", "completions"):
            assert_answers(nodes, interface)
        assert_idle(nodes)
